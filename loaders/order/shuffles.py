"""Shuffles as pure functions: where does a rank within a stratum go?"""

import numpy as np

from loaders.arrays.columns import Array, Ints
from loaders.order.permutation import Keys, permute, subkeys
from loaders.order.rules import Blocks


def by_blocks(ranks: Ints, sizes: Ints, keys: Keys, blocks: Blocks) -> Ints:
    """Whole blocks are permuted, and a last, short one goes to a random place among them."""
    rows, window = blocks.rows, blocks.window
    block_keys, place_keys, window_keys = (subkeys(keys, np.array([n])) for n in range(3))
    whole, short = sizes // rows, sizes % rows
    gap = np.where(short > 0, (place_keys % (whole + 1).astype(np.uint64)).astype(np.int64), whole)

    def start_of(place: Ints) -> Ints:
        return np.minimum(place * rows - np.where(place > gap, rows - short, 0), sizes)

    def place_of(rank: Ints) -> Ints:
        return (rank + np.where(rank >= gap * rows + short, rows - short, 0)) // rows

    group = place_of(ranks) // window
    first, end = start_of(group * window), start_of((group + 1) * window)
    mixed = first + permute(ranks - first, end - first, subkeys(window_keys, group))
    place = place_of(mixed)
    among_whole = np.where(place == gap, 0, place - (place > gap))
    block = np.where(place == gap, whole, permute(among_whole, np.maximum(whole, 1), block_keys))
    return np.asarray(block * rows + mixed - start_of(place), np.int64)


class RunShuffle:
    """Runs of slots in a random order within each stratum. The table has one entry a run."""

    def __init__(self, starts: Array, strata: Array, total: int, key: int) -> None:
        """`starts` are the runs' first slots, and `strata` the first slots of their strata."""
        order = np.lexsort((subkeys(key, np.arange(len(starts))), strata))
        lengths: Array = np.diff(starts.astype(np.int64), append=total)[order]
        self._ends = np.cumsum(lengths)
        self._shifts = starts[order] - (self._ends - lengths)

    def __call__(self, slots: Ints) -> Ints:
        moved: Ints = slots + self._shifts[self._ends.searchsorted(slots, "right")]
        return moved


def interleaved(counts: Ints, stages: Array, key: int | None) -> tuple[Ints, Ints]:
    """For each step, its group and which of that group's `counts` batches it is.

    A group's batches are spread evenly over its stage: each somewhere in its own equal share of
    it, at random by `key`, or else at a point that differs from group to group.
    """
    groups, numbers = _listed(counts, np.arange(len(counts)))
    if key is None:
        offsets = (0.5 + groups * 0.6180339887498949) % 1
    else:
        offsets = (subkeys(key, np.arange(len(groups))) >> 11) / 2.0**53
    order = np.lexsort(((numbers + offsets) / counts[groups], stages[groups]))
    return groups[order], numbers[order]


def consecutive(counts: Ints, stages: Array, key: int | None) -> tuple[Ints, Ints]:
    """Like `interleaved`, but one group after another, in a random order by `key`."""
    order = np.arange(len(counts))
    return _listed(counts, order if key is None else np.lexsort((subkeys(key, order), stages)))


def _listed(counts: Ints, order: Ints) -> tuple[Ints, Ints]:
    sizes = counts[order]
    return np.repeat(order, sizes), np.arange(sizes.sum()) - np.repeat(
        np.cumsum(sizes) - sizes, sizes
    )


def by_length(lengths: Ints, stages: Ints, batch: int, key: int, shuffled: bool) -> Ints:
    """An order for one window: cut it into batches of like length, and keep stages in place."""
    count = len(lengths)
    order = np.lexsort((lengths, stages))
    batches = np.arange(count) // batch
    # Rows are mixed within a batch, so that no rank always gets the longest.
    order = order[np.lexsort((subkeys(key, np.arange(count)), stages, batches))]
    if not shuffled:
        return order
    whole = np.arange(count // batch)
    # Summed, a batch that straddles two stages sorts between those of either.
    places = stages[whole * batch] + stages[whole * batch + batch - 1]
    moved = np.lexsort((subkeys(key, whole + count), places))
    cut = len(whole) * batch
    return np.concatenate([order[:cut].reshape(-1, batch)[moved].reshape(-1), order[cut:]])
