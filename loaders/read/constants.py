"""The source of columns that have one value for all of a shard's rows."""

import threading
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from loaders.arrays.columns import Found, Ints
from loaders.arrays.gather import Gather
from loaders.manifest.file import Locations
from loaders.manifest.header import ColumnInfo
from loaders.read.shard_file import ShardFile


class Constants:
    def __init__(
        self, columns: Sequence[ColumnInfo], entry: Callable[[int], ShardFile], files: int
    ) -> None:
        self._types, self._entry = {c.field: c.arrow_type for c in columns}, entry
        self._lock, self._gather = threading.Lock(), Gather()
        self._row_of = np.full(files, -1)
        self._rows: dict[tuple[str | None, ...], int] = {}

    def fetch(self, files: Ints, at: Locations) -> dict[str, Found]:
        with self._lock:
            if len(unseen := files[self._row_of[files] < 0]):
                self._learn(np.unique(unseen).tolist())
            return self._gather.take(self._row_of[files], None)

    def _learn(self, files: list[int]) -> None:
        known = len(self._rows)
        for file in files:
            values = self._entry(file).file.layout.extra.get("inferred", {})
            row = tuple(map(values.get, self._types))
            self._row_of[file] = self._rows.setdefault(row, len(self._rows))
        if len(self._rows) > known:
            texts = zip(self._types.items(), zip(*self._rows, strict=True), strict=True)
            columns = {name: pa.array(text, pa.string()).cast(kind) for (name, kind), text in texts}
            self._gather = Gather([pa.record_batch(columns)])
