"""The planned global batch at each step: a pure function of the manifest, the seed and the options.

Nothing here knows of workers. Ranks only take slices.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from loaders.arrays.columns import Ints
from loaders.manifest.file import Manifest
from loaders.order.permutation import key_from
from loaders.order.rules import Options, batcher_for
from loaders.order.token_stream import Documents

_ROWS_AT_ONCE = 1 << 15


@dataclass(slots=True)
class Step:
    """One rank's part of one batch."""

    epoch: int
    number: int
    positions: Ints
    is_padding: bool = False
    """The rank was left with nothing, and repeats another's row."""
    documents: Documents | None = None
    """When packing: how the rows at `positions` lie in the sequences."""
    group: int = 0
    """Tells apart groups that come one after another. Their rows may differ in shape."""
    fetched: Any = None
    """Its records from buckets, if `loaders/feed/prefetch.py` has fetched them."""
    stretch: str = ""
    """What the cache holds for it, if that is not the whole manifest."""


class Plan:
    """The batching rule gives each step a span of rows or sequences, and ranks split it evenly."""

    def __init__(self, manifest: Manifest, options: Options) -> None:
        self.manifest, self.options = manifest, options
        self._batcher = batcher = batcher_for(manifest, options)
        self.steps, self.smallest_batch = batcher.steps, batcher.smallest_batch

    def walk(self, epoch: int, first: int, rank: int = 0, ranks: int = 1) -> Iterator[Step]:
        """A rank's steps from `first` to the end of the epoch."""
        stride = max(1, _ROWS_AT_ONCE * ranks // self.options.global_batch_size)
        for start in range(first, self.steps, stride):
            numbers = np.arange(start, min(start + stride, self.steps))
            starts, counts, groups = self._batcher.spans(epoch, numbers)
            each, more = np.divmod(counts, ranks)
            lengths = each + (rank < more)
            padding = lengths == 0
            starts = starts + np.where(padding, rank % counts, rank * each + np.minimum(rank, more))
            rows = self._batcher.rows(epoch, starts, np.maximum(lengths, 1))
            for number, (positions, documents), is_padding, group in zip(
                numbers.tolist(), rows, padding.tolist(), groups.tolist(), strict=True
            ):
                yield Step(epoch, number, positions, is_padding, documents, group)

    def substitute(self, epoch: int, position: int, attempt: int) -> int:
        """A random position of the same group, stage and component."""
        strata = self._batcher.shuffler.strata
        starts, _, sizes = strata.locate(np.array([position]))
        draw = key_from(key_from(self.options.seed, epoch, "substitute"), position, attempt)
        return int(strata.members(starts + draw % int(sizes[0]))[0])
