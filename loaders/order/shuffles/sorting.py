"""A stable counting sort of an epoch's rows, whose keys are computed a chunk at a time."""

from collections.abc import Callable, Iterator

import numpy as np

from loaders.arrays.columns import Ints

_CHUNK_BITS = 18


def chunks(count: int) -> Iterator[Ints]:
    for start in range(0, count, 1 << _CHUNK_BITS):
        yield np.arange(start, min(start + (1 << _CHUNK_BITS), count))


class CountingSort:
    """Of `range(count)` by `key`. Its memory grows only with the number of distinct keys."""

    def __init__(self, count: int, key: Callable[[Ints], Ints]) -> None:
        self._count, self._key = count, key
        self.was_sorted, last = True, -1
        tallies: list[tuple[Ints, Ints]] = []
        for chunk in chunks(count):
            keys = key(chunk)
            self.was_sorted &= bool(last <= keys[0] and (keys[:-1] <= keys[1:]).all())
            last = keys[-1]
            keys = keys if self.was_sorted else np.sort(keys)
            firsts, sizes = _runs(keys)
            tallies.append((keys[firsts], sizes))
            if sum(len(found) for found, _ in tallies) > 2 * len(tallies[0][0]):
                tallies = [_merged(tallies)]
        self.keys, sizes = _merged(tallies)
        """The distinct ones, in order."""
        self.starts: Ints = np.cumsum(sizes) - sizes

    def moves(self) -> Iterator[tuple[Ints, Ints]]:
        """Some of the items, and their places in the sorted list, until all have been given."""
        free = self.starts.copy()
        for chunk in chunks(self._count):
            keys = self._key(chunk)
            order = _stable_order(keys)
            firsts, sizes = _runs(keys := keys[order])
            codes = self.keys.searchsorted(keys[firsts])
            yield chunk[order], np.repeat(free[codes] - firsts, sizes) + np.arange(len(chunk))
            free[codes] += sizes


def _runs(keys: Ints) -> tuple[Ints, Ints]:
    firsts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    return firsts, np.diff(firsts, append=len(keys))


def _merged(tallies: list[tuple[Ints, Ints]]) -> tuple[Ints, Ints]:
    keys, sizes = map(np.concatenate, zip(*tallies, strict=True))
    order = np.argsort(keys, kind="stable")
    firsts, _ = _runs(keys[order])
    return keys[order[firsts]], np.add.reduceat(sizes[order], firsts)


def _stable_order(keys: Ints) -> Ints:
    """numpy sorts values several times as fast as it ranks them, so each key takes its index."""
    if int(keys.max()) >> (63 - _CHUNK_BITS):
        return np.argsort(keys, kind="stable")
    return np.sort(keys << _CHUNK_BITS | np.arange(len(keys))) & ((1 << _CHUNK_BITS) - 1)
