"""`shuffle=Shards()`."""

from dataclasses import dataclass

import numpy as np

from loaders.arrays.columns import Array, Ints
from loaders.order.indexes import Groups, strata_index
from loaders.order.memo import Memo
from loaders.order.permutation import subkeys
from loaders.order.seams import Inputs


@dataclass(frozen=True)
class Shards:
    """Shuffle the order of shards, and leave the rows of each in place."""


class ShardShuffler:
    def __init__(self, rule: Shards, inputs: Inputs, groups: Groups) -> None:
        self.sizes = groups.sizes
        self.strata = strata_index(inputs.manifest, groups.column, by_shard=True)
        self._inputs, self._groups = inputs, groups
        self._runs = Memo(self._make_runs)

    def positions(self, epoch: int, places: Ints) -> Ints:
        starts, ranks, _ = self.strata.locate(self._groups.members(places))
        slots, (ends, shifts) = starts + ranks, self._runs(epoch)
        return self.strata.members(slots + shifts[ends.searchsorted(slots, "right")])

    def _make_runs(self, epoch: int) -> tuple[Array, Array]:
        """For each run of one shard's rows, in shuffled order: its end, and how far it moved."""
        starts, strata = self.strata.runs()
        draws = subkeys(self._inputs.key(epoch, "shards"), np.arange(len(starts)))
        order = np.lexsort((draws, strata))
        lengths = np.diff(starts.astype(np.int64), append=len(self._inputs.manifest))[order]
        ends = np.cumsum(lengths)
        return ends, starts[order] - (ends - lengths)
