"""Disjoint sets of rows, joined many pairs at a time."""

import numpy as np

from loaders.arrays.columns import Array, Ints
from loaders.order.shuffles.piece_index import chunks
from loaders.storage.spill import long_array, long_zeros


class Sets:
    """A set is known by its first row, whatever the order in which it was joined."""

    def __init__(self, rows: int) -> None:
        self._parents = long_array(rows, np.int64)
        for some in chunks(rows):
            self._parents[some] = some

    def firsts(self, rows: Ints) -> Ints:
        found: Ints = self._parents[rows]
        while not np.array_equal(higher := self._parents[found], found):
            self._parents[rows] = found = higher
        return found

    def join(self, rows: Ints, others: Ints) -> None:
        while len(rows):
            rows, others = self.firsts(rows), self.firsts(others)
            apart = rows != others
            rows, others = np.maximum(rows, others)[apart], np.minimum(rows, others)[apart]
            np.minimum.at(self._parents, rows, others)

    def settled(self) -> tuple[Array, Array]:
        """Each row's first, and at each first the size of its set."""
        sizes = long_zeros(len(self._parents), np.int64)
        for some in chunks(len(sizes)):
            np.add.at(sizes, self.firsts(some), 1)
        return self._parents, sizes
