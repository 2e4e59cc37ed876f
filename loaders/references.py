"""Follow reference columns: the positives and negatives of a whole batch, in one read."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from loaders.columns import Column, Columns, Ints, as_list, is_list
from loaders.errors import UsageError
from loaders.manifest.file import Locations, Manifest
from loaders.manifest.header import LENGTH, OFFSET
from loaders.order.permutation import subkeys


@dataclass(frozen=True)
class Pick:
    """Read only `count` of a list of references: the first, or drawn anew each epoch.

    A shorter list comes whole.
    """

    count: int
    random: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.count, int) or self.count < 0:
            raise UsageError(f"Pick({self.count!r}) needs a whole number, 0 or more.")


@dataclass(frozen=True)
class Follower:
    """Reads one reference column. `read` gives the rows at some locations."""

    manifest: Manifest
    name: str
    pick: Pick | None
    read: Callable[[Locations], list[dict[str, Any]]]

    def rows(self, positions: Ints, key: int) -> list[Any]:
        """For each position a row, None or a list of rows. `key` seeds a random pick."""
        names = [self.name, f"{OFFSET}:{self.name}", f"{LENGTH}:{self.name}"]
        stored: Columns = self.manifest.take(
            positions, [n for n in names if n in self.manifest.schema.names]
        )
        counts, ids = _flattened(stored[self.name])
        kept = self._picked(counts, positions, key)
        locators = [
            _flattened(stored[name])[1][kept] if name in stored else None for name in names[1:]
        ]
        found = self.read(self.manifest.locations(ids[kept], *locators)) if len(kept) else []
        counts = np.minimum(counts, self.pick.count) if self.pick else counts
        lists = [found[start:end] for start, end in pairwise([0, *np.cumsum(counts).tolist()])]
        if is_list(self.manifest.schema.field(self.name).type):
            return lists
        return [rows[0] if rows else None for rows in lists]

    def _picked(self, counts: Ints, positions: Ints, key: int) -> Ints:
        owners = np.repeat(np.arange(len(counts)), counts)
        places = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
        order = np.arange(len(owners))
        if self.pick and self.pick.random:
            order = np.lexsort((subkeys(subkeys(key, positions)[owners], places), owners))
        return order[places < self.pick.count] if self.pick else order


def _flattened(column: Column) -> tuple[Ints, Ints]:
    """How many values each row has, and all of them end to end."""
    if isinstance(column, np.ndarray):
        return np.full(len(column), column[0].size), column.reshape(-1).astype(np.int64)
    lists = [np.zeros(0, np.int64) if v is None else np.atleast_1d(v) for v in as_list(column)]
    return np.array(list(map(len, lists))), np.concatenate(lists).astype(np.int64)
