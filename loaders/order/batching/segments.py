"""Where a packed batch's sequences are cut into the parts of its rows."""

from typing import NamedTuple

import numpy as np

from loaders.arrays.columns import Array, Ints
from loaders.order.seams import Documents

_START = np.zeros(1, np.int64)


class Segments(NamedTuple):
    bounds: Ints
    """In the flattened batch."""
    rows: Ints
    """The step's row that each is from, or -1 for padding."""


def segments_of(documents: Documents, length: int, replaced: Array | None) -> Segments:
    """A segment is a row's part of one sequence, or a run of padding."""
    filled, size = documents.filled, documents.sequences * length
    # These count the tokens that are taken, and so no padding.
    row_ends, sequence_ends = documents.taken.cumsum(), filled.cumsum()
    bounds = merged(row_ends, sequence_ends, _START)
    starts = bounds[:-1]
    rows = row_ends.searchsorted(starts, "right")
    if replaced is not None:
        rows[replaced[rows]] = -1
    if bounds[-1] == size:
        return Segments(bounds, rows)
    padding_starts = np.arange(0, size, length) + filled
    places = starts + (padding_starts - sequence_ends)[sequence_ends.searchsorted(starts, "right")]
    bounds = merged(places, padding_starts, np.array([size]))
    with_padding = np.full(len(bounds) - 1, -1)
    with_padding[bounds.searchsorted(places)] = rows
    return Segments(bounds, with_padding)


def merged(*arrays: Ints) -> Ints:
    """`np.union1d`, in a fraction of its time on a batch's few values."""
    (joined := np.concatenate(arrays)).sort()
    is_new = np.ones(len(joined), bool)
    is_new[1:] = joined[1:] != joined[:-1]
    merged: Ints = joined[is_new]
    return merged
