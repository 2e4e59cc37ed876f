"""The planned global batch at each step: a pure function of the manifest, the seed and the options.

Nothing here knows of workers. Ranks only take slices.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat

import numpy as np

from loaders.arrays.columns import Ints
from loaders.errors import UsageError
from loaders.manifest.file import Manifest
from loaders.order import shuffles
from loaders.order.indexes import Groups, Strata, codes_of, group_index, lengths_of, strata_index
from loaders.order.permutation import key_from, permute, subkeys
from loaders.order.rules import Blocks, ByLength, GroupBy, Options, Pack, Shards
from loaders.order.token_stream import Documents, TokenStream

VERSION = 1
"""Of everything that decides the order. A saved state is exact only under its own version."""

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


class Plan:
    """An epoch is a line of places, and a step is a span of it.

    The places are rows, or when packing, sequences. A shuffle decides what stands at each.
    """

    def __init__(self, manifest: Manifest, options: Options) -> None:
        self.manifest, self.options = manifest, options
        rule, size = options.batching, options.global_batch_size
        column = rule.column if isinstance(rule, GroupBy) else None
        self._groups: Groups | None = None if column is None else group_index(manifest, column)
        self._strata: Strata = strata_index(manifest, column, isinstance(options.shuffle, Shards))
        self._stream = None
        sizes = np.array([len(manifest)]) if self._groups is None else self._groups.sizes
        if isinstance(rule, ByLength):
            lengths_of(manifest, np.zeros(1, np.int64), rule.column, "ByLength")
        elif isinstance(rule, Pack):
            self._stream = TokenStream(manifest, rule, options, self._shuffled)
            sizes = np.array([self._stream.sequences(options.drop_last)])
        self._sizes = sizes
        self._counts: Ints = sizes // size if options.drop_last else -(-sizes // size)
        self.steps = int(self._counts.sum())
        if not self.steps:
            what = (
                "sequences" if self._stream else "rows in its largest group" if column else "rows"
            )
            raise UsageError(
                f"{manifest.path} has {sizes.max():,} {what}, too few for a global batch of "
                f"{size:,} with drop_last. Lower batch_size, or pass drop_last=False."
            )
        self.smallest_batch = size if options.drop_last else int(((sizes - 1) % size).min()) + 1
        # Each of these tables is needed for many steps in a row.
        self._schedule = lru_cache(1)(self._make_schedule)
        self._run_shuffle = lru_cache(1)(self._make_run_shuffle)
        self._window = lru_cache(2)(self._make_window)

    def walk(self, epoch: int, first: int, rank: int = 0, ranks: int = 1) -> Iterator[Step]:
        """A rank's steps from `first` to the end of the epoch."""
        stride = max(1, _ROWS_AT_ONCE * ranks // self.options.global_batch_size)
        for start in range(first, self.steps, stride):
            numbers = np.arange(start, min(start + stride, self.steps))
            starts, counts, groups = self._spans(epoch, numbers)
            each, more = np.divmod(counts, ranks)
            lengths = each + (rank < more)
            padding = lengths == 0
            starts = starts + np.where(padding, rank % counts, rank * each + np.minimum(rank, more))
            lengths = np.maximum(lengths, 1)
            if self._stream:
                spans = (numbers.tolist(), starts.tolist(), lengths.tolist(), padding.tolist())
                for number, begin, length, is_padding in zip(*spans, strict=True):
                    positions, documents = self._stream.documents(epoch, begin, length)
                    yield Step(epoch, number, positions, is_padding, documents)
                continue
            ends = np.cumsum(lengths)
            places = np.arange(ends[-1]) + np.repeat(starts - (ends - lengths), lengths)
            slices = map(slice, (ends - lengths).tolist(), ends.tolist())
            parts = map(self._positions(epoch, places).__getitem__, slices)
            rest = padding.tolist(), repeat(None), groups.tolist()
            yield from map(Step, repeat(epoch), numbers.tolist(), parts, *rest)

    def substitute(self, epoch: int, position: int, attempt: int) -> int:
        """A random position of the same group, stage and component."""
        starts, _, sizes = self._strata.locate(np.array([position]))
        draw = key_from(self._key(epoch, "substitute"), position, attempt)
        return int(self._strata.members(starts + draw % int(sizes[0]))[0])

    def _key(self, epoch: int, purpose: str) -> int:
        return key_from(self.options.seed, epoch, purpose)

    def _spans(self, epoch: int, numbers: Ints) -> tuple[Ints, Ints, Ints]:
        """The first place, the number of places and the `Step.group` of each global batch."""
        size, rule, alike = self.options.global_batch_size, self.options.batching, 0 * numbers
        if self._groups is None:
            return numbers * size, np.minimum(size, self._sizes[0] - numbers * size), alike
        groups, batches = (table[numbers] for table in self._schedule(epoch))
        starts = self._groups.starts[groups] + batches * size
        in_turn = isinstance(rule, GroupBy) and not rule.interleave
        return (
            starts,
            np.minimum(size, self._sizes[groups] - batches * size),
            groups if in_turn else alike,
        )

    def _make_schedule(self, epoch: int) -> tuple[Ints, Ints]:
        rule = self.options.batching
        assert isinstance(rule, GroupBy) and self._groups is not None
        arrange = shuffles.interleaved if rule.interleave else shuffles.consecutive
        key = self._key(epoch, "groups") if self.options.shuffle else None
        return arrange(self._counts, self._groups.stages, key)

    def _positions(self, epoch: int, places: Ints) -> Ints:
        rule = self.options.batching
        if not isinstance(rule, ByLength):
            return self._shuffled(epoch, self._groups.members(places) if self._groups else places)
        windows, within = np.divmod(places, rule.window * self.options.global_batch_size)
        cuts = np.flatnonzero(np.diff(windows)) + 1
        parts = zip(windows[np.append(0, cuts)].tolist(), np.split(within, cuts), strict=True)
        return np.concatenate([self._window(epoch, window)[at] for window, at in parts])

    def _make_window(self, epoch: int, window: int) -> Ints:
        rule, shuffle = self.options.batching, self.options.shuffle
        assert isinstance(rule, ByLength)
        size = self.options.global_batch_size
        rows = rule.window * size
        # What drop_last leaves out goes before the sort, or it would always be the longest rows.
        end = min((window + 1) * rows, self.steps * size, len(self.manifest))
        positions = self._shuffled(epoch, np.arange(window * rows, end))
        stages = np.zeros(len(positions), np.int64)
        if "stage" in self.manifest.carried:
            stages[1:] = np.cumsum(np.diff(codes_of(self.manifest, "stage", positions)) != 0)
        lengths = lengths_of(self.manifest, positions, rule.column, "ByLength")
        key = key_from(self._key(epoch if shuffle else 0, "lengths"), window)
        return positions[shuffles.by_length(lengths, stages, size, key, bool(shuffle))]

    def _shuffled(self, epoch: int, positions: Ints) -> Ints:
        """What the shuffle puts at these positions."""
        shuffle = self.options.shuffle
        if shuffle is False:
            return positions
        starts, ranks, sizes = self._strata.locate(positions)
        if isinstance(shuffle, Shards):
            return self._strata.members(self._run_shuffle(epoch)(starts + ranks))
        keys = subkeys(self._key(epoch, "rows"), starts)
        if isinstance(shuffle, Blocks):
            return self._strata.members(starts + shuffles.by_blocks(ranks, sizes, keys, shuffle))
        return self._strata.members(starts + permute(ranks, sizes, keys))

    def _make_run_shuffle(self, epoch: int) -> shuffles.RunShuffle:
        return shuffles.RunShuffle(
            *self._strata.runs(), len(self.manifest), self._key(epoch, "shards")
        )
