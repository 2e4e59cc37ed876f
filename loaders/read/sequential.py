"""Read one whole shard in order, with its sidecars, as Arrow. It bypasses the cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from loaders import formats
from loaders.arrays.names import row_name
from loaders.arrays.to_arrow import to_arrow
from loaders.errors import RowError, reason
from loaders.formats.base import RecordFormat, transposed
from loaders.manifest.file import Manifest
from loaders.manifest.header import ColumnInfo, DatasetInfo
from loaders.read.file_table import FileTable
from loaders.read.shard_file import ShardFile
from loaders.storage.cache import Cache

BadRow = Callable[[int, RowError], None]


def _refuse(row: int, error: RowError) -> None:
    raise error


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
    def path(self) -> str:
        return self.entries[""].file.path

    def batches(
        self, names: Sequence[str] | None, rows: int, bad_row: BadRow = _refuse
    ) -> Iterator[pa.RecordBatch]:
        """Batches of `rows` rows with `sample_id` and these columns, or all. Images stay bytes.

        A row that does not parse goes to `bad_row`. If that returns, the row holds nulls.
        """
        known = self.dataset.columns
        wanted = [column for column in known if names is None or column.name in names]
        unknown = set(names or ()) - {"sample_id", *(column.name for column in known)}
        open_ended = self.dataset.unscanned and (names is None or bool(unknown))
        parts = [
            _part_batches(entry, columns, rows, open_ended and not part, bad_row)
            for part, entry in self.entries.items()
            if (columns := [column for column in wanted if column.part == part])
            or (open_ended and not part)
        ]
        for start in range(0, self.rows, rows):
            ids = (self.id << 32) + np.arange(start, min(start + rows, self.rows))
            found = {"sample_id": pa.array(ids)} | {c.name: pa.nulls(len(ids)) for c in wanted}
            for part_batches in parts:
                found |= next(part_batches)
            yield pa.record_batch(found | {n: pa.nulls(len(ids)) for n in unknown - found.keys()})
        for part_batches in parts:
            next(part_batches, None)  # The end of a file is where its row count is checked.


def _recut(entry: ShardFile, fields: list[str] | None, rows: int) -> Iterator[pa.RecordBatch]:
    """A file's stored batches, recut so that all but the last have `rows` rows."""
    entry.check(Cache())
    held: list[pa.RecordBatch] = []
    count = 0
    for piece in range(len(entry.file.layout.pieces)):
        for batch in entry.piece_batches(piece, fields):
            while count + batch.num_rows >= rows:
                held.append(batch.slice(0, rows - count))
                yield held[0] if len(held) == 1 else pa.concat_batches(held)
                held, count, batch = [], 0, batch.slice(rows - count)
            if batch.num_rows:
                held.append(batch)
                count += batch.num_rows
    if held:
        yield pa.concat_batches(held)


def _part_batches(
    entry: ShardFile, columns: list[ColumnInfo], rows: int, everything: bool, bad_row: BadRow
) -> Iterator[dict[str, pa.Array]]:
    names = {column.field: column.name for column in columns}
    fields = None if everything else list(names)
    module = formats.get(entry.format)
    parser = module if isinstance(module, RecordFormat) else None
    for number, batch in enumerate(_recut(entry, fields, rows)):
        if parser:
            parsed: list[dict[str, Any]] = []
            for row, record in enumerate(batch[0].to_pylist(), number * rows):
                try:
                    parsed.append(parser.parse(record, fields, entry.file))
                except (ValueError, OverflowError, RowError) as error:
                    problem = f"{entry.where(row)} cannot be read: {reason(error)}. Repair it."
                    bad_row(row, RowError(problem))
                    parsed.append({})
            arrays = {name: to_arrow(values) for name, values in transposed(parsed, fields).items()}
        else:
            arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        yield {names.get(field) or row_name(field, ()): array for field, array in arrays.items()}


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
