"""Write scans into the catalog. A function that takes a connection needs a `transaction`."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from catalog.build.index_file import FileIndex
from catalog.build.scan import PartScan, ShardScan
from catalog.build.schema import Schema
from catalog.build.targets import natural_key
from catalog.db import locks, records, types, views
from catalog.db.connection import Connection, open_catalog, registered, scalar, transaction
from catalog.db.locks import CatalogFile
from catalog.db.records import Column, Dataset
from catalog.db.sqltext import quoted, script
from loaders.arrays.columns import Ints
from loaders.arrays.json_text import JSON
from loaders.arrays.widen import conform
from loaders.errors import ShardcatError
from loaders.order.permutation import subkeys

_FEW_CELLS = 1 << 20
_PART_ROWS = 4096
_BY_SHARD = ("_index.files", "_index.shards", "_index.bad_rows", "_index.inferred")


def create_dataset(connection: Connection, dataset: Dataset) -> None:
    dataset.id = _take_ids(connection, "next_dataset_id", 1)
    connection.execute(script("build/rows_table", table=dataset.table))


def drop_dataset(connection: Connection, dataset: Dataset) -> None:
    view = quoted(dataset.name)
    connection.execute(script("build/drop_dataset", id=dataset.id, view=view, table=dataset.table))
    records.forget_dataset(connection, dataset)


def claim_dataset(db: CatalogFile, name: str, wait: bool = True) -> AbstractContextManager[object]:
    """A build acts on a plan that it made earlier, so only one build or drop of a dataset runs."""
    return (locks.claim if wait else locks.claim_now)(db, f"changes to {name!r}")


def remove_dataset(db: CatalogFile, name: str) -> None:
    with open_catalog(db) as connection:
        records.load_dataset(connection, db, name)
    with claim_dataset(db, name), transaction(db) as connection:
        drop_dataset(connection, records.load_dataset(connection, db, name))
        for table in "shard_keys", "sides", "marks", "rounds", "arrivals":  # They outlast a build.
            connection.execute(f"DELETE FROM _index.{table} WHERE dataset = ?", [name])
        views.write_samples_view(connection, records.load_datasets(connection, db).values())


def renew_views(db: CatalogFile) -> None:
    """Bring an earlier release's views up to date, unless the catalog is busy or read-only."""
    with suppress(ShardcatError), transaction(db) as connection:
        views.write_samples_view(connection, records.load_datasets(connection, db).values())


def drop_parts(connection: Connection, dataset: Dataset, parts: Collection[str]) -> None:
    """Remove whole sidecars or annotations, with their columns."""
    for column in dataset.columns:
        if column.part in parts:
            connection.execute(f"ALTER TABLE {dataset.table} DROP COLUMN {column.stored_as}")
    dataset.columns = [column for column in dataset.columns if column.part not in parts]
    connection.execute(script("build/drop_parts", id=dataset.id), {"parts": list(parts)})


def drop_unused_roots(connection: Connection, db: CatalogFile, dataset: Dataset) -> None:
    settings = dataset.settings
    used = {root for (root,) in connection.sql("SELECT DISTINCT root FROM _index.files").fetchall()}
    patterns = *settings.paths, *settings.sidecars.values(), *settings.files.values()
    used |= {dataset.name, *(pattern.root for pattern in patterns)}
    kept_in = dataset.roots.get(dataset.annotation_root)
    if kept_in and kept_in.relative != os.path.basename(records.default_folder(db)):
        used.add(kept_in.name)  # The user chose it, perhaps for annotations that are yet to come.
    dataset.roots = {name: root for name, root in dataset.roots.items() if name in used}


def are_sparse(scans: Sequence[ShardScan]) -> bool:
    """Whether their rows in the table would be far larger than their values."""
    fields = [scan.fields() for scan in scans]
    cells = len({key for some in fields for key in some}) * sum(scan.rows for scan in scans)
    return cells > max(_FEW_CELLS, 16 * sum(len(f.held) for some in fields for f in some.values()))


def write_scans(
    connection: Connection,
    dataset: Dataset,
    scans: Sequence[ShardScan],
    recipe: str,
    removed: Collection[str] = (),
) -> list[int]:
    """Add, replace and update these shards, and remove others by name. Returns the scans' ids."""
    schema = Schema(connection, dataset)
    for scan in scans:
        for part, found in scan.parts.items():
            schema.absorb(part, found.index.fields if found.index else {})
    schema.apply()
    mine = f"FROM _index.shards WHERE dataset_id = {dataset.id}"
    ids = dict(connection.sql(f"SELECT shard, shard_id {mine}").fetchall())
    new = [scan for scan in scans if scan.is_new]
    gone = [ids.pop(name) for name in {*removed, *(scan.shard for scan in new)} if name in ids]
    for table in (dataset.table, *_BY_SHARD) if gone else ():
        connection.execute(f"DELETE FROM {table} WHERE shard_id IN (SELECT unnest(?))", [gone])
    # A shard that another command removed meanwhile has nothing left to update.
    kept = [(ids[scan.shard], scan) for scan in scans if scan.shard in ids]
    added = list(enumerate(new, _take_ids(connection, "next_shard_id", len(new))))
    for part in dict.fromkeys(part for _, scan in kept for part in scan.parts):
        _update_rows(connection, dataset, part, kept)
    if added:
        _insert_rows(connection, dataset, added)
    place = {"dataset_id": dataset.id, "shard_index": 0, "first_row": 0}
    shards = [
        {"shard_id": at, "shard": scan.shard, "rows": scan.rows} | place for at, scan in added
    ]
    records.insert_rows(connection, "shards", shards)
    bad = [
        {"shard_id": at, "row_idx": row, "error": error.encode(errors="backslashreplace").decode()}
        for at, scan in added
        for row, error in scan.bad_rows.items()
    ]
    records.insert_rows(connection, "bad_rows", bad)
    _write_files(connection, kept + added, recipe)
    if added or gone:
        _renumber(connection, dataset)
    return [shard_id for shard_id, _ in kept + added]


def write_inferred(
    connection: Connection, dataset: Dataset, shards: list[str], columns: Mapping[str, pa.Array]
) -> None:
    """`columns` have a value for each of `shards`, of which the catalog may lack some."""
    values = {
        "shard": pa.array(shards * len(columns), pa.string()),
        "name": pa.array([name for name in columns for _ in shards], pa.string()),
        "value": pa.chunked_array([c.cast(pa.string()) for c in columns.values()], pa.string()),
    }
    with registered(connection, "new_values", pa.table(values)):
        connection.execute(script("build/replace_inferred", id=dataset.id))


def publish(
    connection: Connection, db: CatalogFile, dataset: Dataset, touched: Collection[int] | None
) -> list[str]:
    """Record the dataset, its views, and the token totals of `touched` (None for all shards).

    Returns notes on those of its columns that `samples` cannot hold.
    """
    records.save_dataset(connection, db, dataset)
    views.write_dataset_view(connection, dataset)
    if touched is None or touched:
        low, high = (0, 2**31) if touched is None else (min(touched), max(touched))
        tokens = views.expression(dataset, "tokens")
        connection.execute(
            script(
                "build/token_totals",
                table=views.rows_of(dataset),
                tokens=tokens,
                low=low,
                high=high,
            )
        )
    notes = views.write_samples_view(connection, records.load_datasets(connection, db).values())
    return [notes[key] for c in dataset.all_columns if (key := c.sql_name.lower()) in notes]


def _take_ids(connection: Connection, counter: str, count: int) -> int:
    first: int = scalar(connection, f"SELECT {counter} FROM _index.meta")
    connection.execute(f"UPDATE _index.meta SET {counter} = {first + count}")
    return first


class _Run(NamedTuple):
    """Some rows of one shard."""

    shard_id: int
    scan: ShardScan
    start: int
    end: int


def _whole(scans: list[tuple[int, ShardScan]]) -> list[_Run]:
    return [_Run(shard_id, scan, 0, scan.rows) for shard_id, scan in scans]


def _insert_rows(
    connection: Connection, dataset: Dataset, scans: list[tuple[int, ShardScan]]
) -> None:
    insert = f"INSERT INTO {dataset.table} BY NAME FROM new_rows"
    if not are_sparse([scan for _, scan in scans]):
        with registered(connection, "new_rows", _new_rows(dataset, _whole(scans))):
            connection.execute(insert)
        return
    part = _Part(_new_rows(dataset, [_Run(*scans[0], 0, 0)]))
    with registered(connection, "new_rows", part):
        for at, scan in scans:
            for start in range(0, scan.rows, _PART_ROWS):
                run = _Run(at, scan, start, min(start + _PART_ROWS, scan.rows))
                part.table = _new_rows(dataset, [run])
                connection.execute(insert)


@dataclass
class _Part:
    """Rows that can be swapped for the next. A transaction keeps all that it ever registered."""

    table: pa.Table

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.table.__arrow_c_stream__(requested_schema)


def draw_seed(dataset: str, shard: str) -> int:
    """What the `draw_key`s of a shard's rows are made from."""
    return int.from_bytes(hashlib.blake2b(f"{dataset}\0{shard}".encode(), digest_size=8).digest())


def _new_rows(dataset: Dataset, runs: list[_Run]) -> pa.Table:
    counts, ids = [run.end - run.start for run in runs], _sample_ids(runs)
    seeds = np.array([draw_seed(dataset.name, run.scan.shard) for run in runs], np.uint64)
    columns = {
        "sample_id": ids,
        "shard_id": ids >> 32,
        "draw_key": subkeys(seeds.repeat(counts), ids & 0xFFFFFFFF),
    }
    for part in dict.fromkeys(["", *(column.part for column in dataset.columns)]):
        columns |= _part_columns(dataset, part, runs)
    table = pa.table(columns)
    if bad := [(run.shard_id << 32) + row for run in runs for row in run.scan.bad_rows]:
        return table.filter(~np.isin(ids, bad))
    return table


def _sample_ids(runs: list[_Run]) -> Ints:
    firsts = [(run.shard_id << 32) + run.start for run in runs]
    counts = np.array([run.end - run.start for run in runs])
    ids: Ints = (firsts - (counts.cumsum() - counts)).repeat(counts) + np.arange(counts.sum())
    return ids


def _part_columns(dataset: Dataset, part: str, runs: list[_Run]) -> dict[str, pa.ChunkedArray]:
    """The table's columns that come from one file of each shard."""
    indexes = [
        (scan.parts[part].index if part in scan.parts else None, start, end)
        for _, scan, start, end in runs
    ]
    columns = {}
    for at, name in enumerate(() if part else ("byte_offset", "byte_length")):
        columns[name] = _joined([_spans(at, *each) for each in indexes])
    for column in (column for column in dataset.columns if column.part == part):
        columns[column.stored_as] = _joined([_values(column, *each) for each in indexes])
    return columns


def _spans(at: int, index: FileIndex | None, start: int, end: int) -> pa.Array:
    if index and index.spans:
        return pa.array(index.spans[at][start:end], pa.int64())
    return pa.nulls(end - start, pa.int64())


def _values(column: Column, index: FileIndex | None, start: int, end: int) -> pa.Array:
    found = index.fields.get(column.field) if index else None
    values = pa.nulls(end - start) if found is None else found.between(start, end)
    if found and column.payload and not found.payload:
        values = types.lengths(values)
    values = conform(values, column.stored_type)
    return values.storage if values.type == JSON else values


def _joined(pieces: list[pa.Array]) -> pa.ChunkedArray:
    """Short pieces are copied into one, since DuckDB has a fixed cost for each."""
    joined = pa.chunked_array(pieces)
    is_short = len(pieces) > 1 and len(joined) < 2048 * len(pieces)
    return pa.chunked_array([joined.combine_chunks()]) if is_short else joined


def _update_rows(
    connection: Connection,
    dataset: Dataset,
    part: str,
    scans: list[tuple[int, ShardScan]],
) -> None:
    runs = [run for run in _whole(scans) if part in run.scan.parts and run.scan.parts[part].index]
    if not runs or not (columns := _part_columns(dataset, part, runs)):
        return
    ids = [shard_id for shard_id, _ in scans]
    changes = ", ".join(f"{name} = n.{name}" for name in columns)
    with registered(connection, "new_rows", pa.table({"sample_id": _sample_ids(runs)} | columns)):
        shards = {"low": min(ids), "high": max(ids)}
        connection.execute(
            script("build/update_rows", table=dataset.table, changes=changes, **shards)
        )


def _write_files(connection: Connection, scans: list[tuple[int, ShardScan]], recipe: str) -> None:
    def stamped(shard_id: int, part: str, found: PartScan) -> dict[str, object]:
        place = {"root": found.place.root, "path": found.place.relative}
        return {"shard_id": shard_id, "part": part} | place | vars(found.stamp)

    files = [(at, part, found) for at, scan in scans for part, found in scan.parts.items()]
    if touched := [stamped(*file) for file in files if file[2].index is None]:
        with registered(connection, "new_files", pa.Table.from_pylist(touched)):
            connection.execute(script("build/touch_files"))
    scanned = [
        stamped(shard_id, part, found)
        | vars(found.layout)
        | {
            "format": found.format,
            "extra": json.dumps(found.layout.extra),
            "recipe": recipe + found.companions + (found.named.spelled() if found.named else ""),
        }
        for shard_id, part, found in files
        if found.index is not None
    ]
    if scanned:
        with registered(connection, "new_files", pa.Table.from_pylist(scanned)):
            connection.execute(script("build/replace_files"))


def _renumber(connection: Connection, dataset: Dataset) -> None:
    mine = f"FROM _index.shards WHERE dataset_id = {dataset.id}"
    shards = connection.sql(f"SELECT shard, shard_id, rows {mine}").fetchall()
    shards.sort(key=lambda shard: natural_key(shard[0]))
    ids, rows = (np.array([shard[at] for shard in shards], np.int64) for at in (1, 2))
    order = {"shard_id": ids, "shard_index": np.arange(len(ids)), "first_row": rows.cumsum() - rows}
    with registered(connection, "new_order", pa.table(order)):
        connection.execute(script("build/renumber_shards"))
