"""A stretch of steps, with what the cache holds for it where it cannot hold the whole manifest.

It is kept in the cache itself, so the ranks and workers of a machine need only share its key.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import pyarrow as pa

from loaders.arrays.columns import Array, Ints
from loaders.arrays.row_set import RowSet, row_set
from loaders.arrays.stored import as_arrays, as_batch

UNCACHED = "uncached"
"""The key for steps of which not even one has room. No entry has it."""

_current: ContextVar[str] = ContextVar("stretch", default="")
current_stretch = _current.get


@contextmanager
def within(key: str) -> Iterator[None]:
    """Reads in this block are for steps of this stretch. '' is for the whole manifest."""
    token = _current.set(key)
    try:
        yield
    finally:
        _current.reset(token)


@dataclass(frozen=True)
class Stretch:
    steps: int
    first_use: Sequence[Ints]
    """For each piece of each copy: about how many steps pass before it is read, or -1."""
    rows: dict[str, RowSet]
    """By a copy's users. With none, each piece keeps all rows that the manifest reads of it."""
    decoded: float
    """The bytes to decode for it."""
    passes: float
    """How often an epoch would decode the manifest's pieces, if all its stretches were alike."""

    def as_batch(self) -> pa.RecordBatch:
        arrays: dict[str, Array | list[float]] = {"head": [self.steps, self.decoded, self.passes]}
        arrays |= {f"first {at}": first for at, first in enumerate(self.first_use)}
        for users, rows in self.rows.items():
            arrays |= {f"rows {name} {users}": array for name, array in rows.arrays.items()}
        return as_batch(arrays)

    @classmethod
    def of(cls, batch: pa.RecordBatch) -> "Stretch":
        arrays = as_arrays(batch)
        steps, decoded, passes = arrays["head"].tolist()
        named = [(name.split(" ", 2), array) for name, array in arrays.items()]
        first_use = [array for name, array in named if name[0] == "first"]
        rows = {name[2]: row_set({name[1]: array}) for name, array in named if name[0] == "rows"}
        return cls(int(steps), first_use, rows, decoded, passes)
