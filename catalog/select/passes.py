"""Which rows a mix's partial pass takes, and where each starts. Nothing here does I/O.

In SQL these are window functions, which sort every row, and slow down sharply once they spill.
"""

import numpy as np

from loaders.arrays.columns import Array
from loaders.order.permutation import subkeys

_CHUNK_ROWS = 1 << 20
_BUCKET_BITS = 16


def starts(sizes: Array) -> Array:
    """The size of the rows before each."""
    totals: Array = np.cumsum(sizes)
    totals -= sizes
    return totals


def drawn(sizes: Array, budget: int, key: int) -> Array:
    """A mask of rows that are drawn uniformly, up to and including one that crosses the budget.

    Rows are taken in the order of their random numbers. Only one bucket of those needs sorting.
    """
    buckets = np.empty(len(sizes), np.uint16)
    held = np.zeros(1 << _BUCKET_BITS)
    for first in range(0, len(sizes), _CHUNK_ROWS):
        chunk = slice(first, min(first + _CHUNK_ROWS, len(sizes)))
        draws = subkeys(key, np.arange(chunk.start, chunk.stop))
        buckets[chunk] = draws >> np.uint64(64 - _BUCKET_BITS)
        held += np.bincount(buckets[chunk], sizes[chunk], len(held))
    edge = min(int(np.searchsorted(np.cumsum(held), budget)), len(held) - 1)
    is_drawn: Array = buckets < edge
    places = np.flatnonzero(buckets == edge)
    places = places[np.argsort(subkeys(key, places), kind="stable")]
    is_drawn[places] = held[:edge].sum() + starts(sizes[places]) < budget
    return is_drawn
