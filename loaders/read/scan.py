"""Read a shard, or some of its rows, in order and with its sidecars. It bypasses the cache.

Annotate, verify, `payload()` and a mirror's export all read so. Decoding is a later stage.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, Self

import numpy as np
import pyarrow as pa

from loaders.arrays.as_written import as_written
from loaders.arrays.columns import Column, Found, Ints, as_list, stored_dtype
from loaders.arrays.gather import Gather
from loaders.arrays.json_text import JSON
from loaders.arrays.parsed import numeric_kind, to_arrow
from loaders.arrays.subset import taken_as_is
from loaders.arrays.widen import HUGE, TEXT, conform, from_python
from loaders.formats.base import Fields
from loaders.formats.spans import Spans
from loaders.formats.tensor.arrays import as_arrow
from loaders.manifest.file import Locations, Manifest
from loaders.manifest.header import INFERRED, ColumnInfo, DatasetInfo
from loaders.read.files import FileTable
from loaders.read.gather.parts import PartReader, parts_of
from loaders.read.gather.source import parsed
from loaders.read.gather.spans import Form
from loaders.read.gather.tables import Constants
from loaders.read.shard_file import ShardFile
from loaders.storage.paths import is_url
from loaders.storage.staged import NOTHING, Staged


@dataclass(frozen=True)
class Shard:
    """All that is needed to read a shard. It is small, and can be sent to another process."""

    id: int
    name: str
    dataset: DatasetInfo
    entries: dict[str, ShardFile]
    """The shard's own file under the name '', and its sidecars and annotations."""

    @property
    def rows(self) -> int:
        return self.entries[""].rows

    @property
    def good_rows(self) -> int:
        return self.rows - len(self.entries[""].file.bad_rows)

    @property
    def path(self) -> str:
        return self.entries[""].file.path

    @property
    def size(self) -> int:
        """Of its own file."""
        return self.entries[""].stamp.size

    @property
    def chosen(self) -> Ints | None:
        """The rows that `batches` gives, unless it gives all."""
        return None

    @property
    def is_divisible(self) -> bool:
        """Whether reading a `span` of its rows needs no copy of a whole file."""
        return not any(
            is_url(entry.file.path) or (entry.cached and not entry.format.streams)
            for entry in self.entries.values()
        )

    def with_paths(self) -> Self:
        """The same, but its columns of `--files` give their paths and not the files' content."""
        columns = [replace(column, home=None) for column in self.dataset.columns]
        return replace(self, dataset=replace(self.dataset, columns=columns))

    def scan(
        self,
        names: Sequence[str] | None,
        rows: int,
        only: Ints | None = None,
        as_arrow: bool = False,
        spans_as: Form = "file",
        span: range | None = None,
    ) -> Iterator["Scanned"]:
        """These columns, or all, of `rows` rows at a time, less bad rows and any not in `only`.

        Values are those that a manifest's reader gathers. `as_arrow`, Arrow columns stay so.
        With a `span`, only those rows are read.
        """
        own, span = self.entries[""], span or range(self.rows)
        notes = [Spans.of(own.file)]
        parts = [p if p.name else p.with_spans(notes) for p in parts_of(self.dataset, names)]
        inferred = [
            PartReader(part, own.format, Constants(part.columns, lambda _: own, 1), lambda _: own)
            for part in parts
            if part.name == INFERRED
        ]
        files = [
            (part, entry, _recut(entry, part.fields, rows, span))
            for part in parts
            if (entry := self.entries.get(part.name))
        ]
        is_wanted = np.full(self.rows, only is None)
        if only is not None:
            is_wanted[only] = True
        is_wanted[list(own.file.bad_rows)] = False
        for start in span[::rows]:
            readers = [
                PartReader(
                    part,
                    entry.format,
                    _StoredBatch(entry, part.fields, next(batches), start, as_arrow),
                    [entry].__getitem__,
                    spans_as=spans_as,
                )
                for part, entry, batches in files
            ]
            numbers = start + np.flatnonzero(is_wanted[start : min(start + rows, span.stop)])
            if len(numbers):
                zeros = np.zeros_like(numbers)
                at = Locations((self.id << 32) + numbers, zeros, numbers, zeros, zeros)
                yield Scanned(at, readers + inferred)
        for *_, batches in files:
            next(batches, None)  # The end of a file is where its row count is checked.

    def batches(
        self,
        names: Sequence[str] | None,
        rows: int,
        spans_as: Form = "file",
        span: range | None = None,
    ) -> Iterator[pa.RecordBatch]:
        """Arrow batches with `sample_id` and these columns, or all. Images stay encoded."""
        infos = {c.name: c for c in self.dataset.columns if names is None or c.name in names}
        # The build has not seen all the values of a shard that it did not open.
        typed = {n: c for n, c in infos.items() if c.part or not self.dataset.unscanned}
        if (only := self.chosen) is not None and not len(only):
            return
        for scanned in self.scan(names, rows, only, as_arrow=True, spans_as=spans_as, span=span):
            at = scanned.at
            found = dict.fromkeys(["sample_id", *infos, *(names or ())], pa.nulls(len(at)))
            found |= {name: _as_arrow(c, typed.get(name)) for name, c in scanned.read(at).items()}
            yield pa.record_batch(found | {"sample_id": pa.array(at.ids)})


@dataclass(frozen=True)
class Scanned:
    """Neighbouring rows of a shard, which can be read again and again."""

    at: Locations
    readers: list[PartReader]

    def read(self, at: Locations) -> dict[str, Any]:
        """The columns of some of these rows."""
        found = (reader.read(at.shards, at, NOTHING) for reader in self.readers)
        return {name: column for columns in found for name, column in columns.items()}


class _StoredBatch:
    """The source of the rows that a scan has just taken from a file."""

    def __init__(
        self, entry: ShardFile, fields: Fields, batch: pa.RecordBatch, start: int, as_arrow: bool
    ) -> None:
        self._entry, self._fields, self._batch = entry, fields, batch
        self._start, self._as_arrow = start, as_arrow

    def fetch(self, files: Ints, at: Locations, staged: Staged) -> Mapping[str, Found]:
        rows, format = at.rows - self._start, self._entry.format
        if format.parse:
            records = as_list(Gather([self._batch]).take(rows, None)["record"])
            return parsed(format, self._fields, records, repeat(self._entry.file))
        if not self._as_arrow:
            return Gather([self._batch]).take(rows, None)
        batch = self._batch if len(rows) == len(self._batch) else taken_as_is(self._batch, rows)
        # Booleans, bfloat16 and JSON lie in their files in a form that means nothing to Arrow.
        odd = [f.name for f in batch.schema if f.type == JSON or stored_dtype(f) is not None]
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        return columns | Gather([self._batch.select(odd)]).take(rows, None) if odd else columns


def _as_arrow(column: Column | pa.Array, info: ColumnInfo | None) -> pa.Array:
    """Numbers and absent text come in the dataset's type, and other JSON as it was written."""
    if not isinstance(column, list):
        return as_arrow(column) if isinstance(column, np.ndarray) else column
    if any(isinstance(value, np.ndarray) for value in column):
        return to_arrow(column)
    if info and (info.kind in ("number", "numbers") or info.arrow_type == HUGE):
        return conform(from_python([None if v == {} else v for v in column]), info.arrow_type)
    if info and info.arrow_type == TEXT and column.count(None) == len(column):
        return pa.nulls(len(column), TEXT)
    if info is None and numeric_kind((guess := from_python(column)).type)[0] != "plain":
        return guess
    return as_written(column)


def _recut(entry: ShardFile, fields: Fields, rows: int, span: range) -> Iterator[pa.RecordBatch]:
    """A file's stored batches, recut so that all but the last have `rows` rows."""
    entry.check()
    held: list[pa.RecordBatch] = []
    count = 0
    for batch in entry.all_batches(fields, span):
        while count + batch.num_rows >= rows:
            held.append(batch.slice(0, rows - count))
            yield held[0] if len(held) == 1 else pa.concat_batches(held)
            held, count, batch = [], 0, batch.slice(rows - count)
        if batch.num_rows:
            held.append(batch)
            count += batch.num_rows
    if held:
        yield pa.concat_batches(held)


def shards_of(
    file_table: FileTable, shards: pa.Table, datasets: Sequence[DatasetInfo]
) -> list[Shard]:
    """The inventory's shards, in its order."""
    by_name = {dataset.name: dataset for dataset in datasets}
    columns = (shards[name].to_pylist() for name in ("shard_id", "shard", "dataset"))
    found = [
        Shard(at, name, by_name[dataset], {}) for at, name, dataset in zip(*columns, strict=True)
    ]
    for index, part in enumerate(file_table.table["part"].to_pylist()):
        found[file_table.shard_of[index]].entries[part] = file_table.entry(index)
    return found


def shards_in(manifest: Manifest) -> list[Shard]:
    return shards_of(FileTable.of(manifest), manifest.shards, manifest.header.datasets)
