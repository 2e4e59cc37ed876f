"""A ready collate function for rows that were padded to a common length."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loaders import tensors
from loaders.columns import Array, Column, Columns, holds
from loaders.errors import ShardcatError, UsageError, unknown


@dataclass(frozen=True)
class TrimPadding:
    """The default batch, less the columns of each key that hold only `pad_id`.

    `keys` maps each key to its followers, which lose the same columns. Rows of unlike lengths are
    padded first: keys with `pad_id`, and followers with 0.
    """

    pad_id: int
    keys: Mapping[str, Sequence[str]]

    def __post_init__(self) -> None:
        if not isinstance(self.keys, Mapping) or not all(
            isinstance(followers, list | tuple) for followers in self.keys.values()
        ):
            raise UsageError(
                f"TrimPadding's keys are {self.keys!r}. Give each a list of followers, as in "
                "{'input_ids': ['attention_mask'], 'targets': []}."
            )

    def __call__(self, rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
        batch: dict[str, Any] = tensors.collate(rows)
        names = [name for key, followers in self.keys.items() for name in (key, *followers)]
        columns: Columns = {
            n: [tensors.to_array(row[n]) for row in rows] for n in names if n in batch
        }
        trimmed = self.trim(batch | columns)
        return batch | {name: tensors.to_tensor(np.asarray(trimmed[name])) for name in names}

    def trim(self, columns: Columns) -> Columns:
        """The same on columns, with no rows built."""
        result = dict(columns)
        for key, followers in self.keys.items():
            values = _rectangle(columns, key, self.pad_id)
            kept = (values != self.pad_id).any(axis=(0, *range(2, values.ndim)))
            width = int(np.count_nonzero(kept))
            chosen = slice(width) if kept[:width].all() else kept
            for name in (key, *followers):
                array = values if name == key else _rectangle(columns, name, 0)
                if array.shape[1] != len(kept):
                    raise ShardcatError(
                        f"TrimPadding: {name!r} has {array.shape[1]:,} columns, but follows "
                        f"{key!r}, which has {len(kept):,}. Check its keys."
                    )
                result[name] = np.ascontiguousarray(array[:, chosen])
        return result


def _rectangle(columns: Columns, name: str, fill: int) -> Array:
    if name not in columns:
        raise unknown("column", name, "For TrimPadding, the batch", columns)
    column: Column = columns[name]
    if isinstance(column, np.ndarray) and column.ndim > 1:
        return column
    if not all(isinstance(row, np.ndarray) and row.ndim for row in column):
        raise ShardcatError(f"TrimPadding: {name!r} does not hold a tensor in every row.")
    shape = len(column), max(map(len, column)), *column[0].shape[1:]
    dtype = np.result_type(*{row.dtype for row in column})
    if dtype.kind in "iu" and not holds(dtype, fill):
        dtype = np.dtype(np.int64)
    padded = np.zeros(shape, dtype)
    if fill:
        padded[...] = fill
    for target, row in zip(padded, column, strict=True):
        target[: len(row)] = row
    return padded
