"""`payload(sample_id, 'text')`: a column's values in SQL, from the shards where they lie."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from catalog.db import records
from catalog.db.connection import Connection, scalar
from catalog.db.records import Dataset
from catalog.db.sqltext import literal, names_in, quoted, sql_type
from catalog.db.types import index_type
from loaders import storage
from loaders.arrays.as_written import plain
from loaders.arrays.columns import Ints, groups, is_bytes, is_list
from loaders.arrays.widen import TEXT, conform, widen_all
from loaders.errors import ShardcatError
from loaders.manifest.header import ROW_MASK
from loaders.read.scan import Shard
from loaders.storage.cache import Cache

_ROWS_AT_ONCE = 2048
_OPEN_SHARDS = 8


def calls_payload(connection: Connection, sql: str) -> bool:
    """Unless the name is that of the user's own macro."""
    own = "SELECT count(*) FROM duckdb_functions() WHERE function_name = 'payload'"
    return "payload" in names_in(sql) and not scalar(
        connection, f"{own} AND database_name != 'temp'"
    )


@contextmanager
def payloads(connection: Connection, datasets: dict[str, Dataset], sql: str) -> Iterator[None]:
    """Offer the function in the block, if this SQL calls it."""
    if not calls_payload(connection, sql):
        yield
        return
    shards = records.load_shards(connection, datasets)
    reader = _Reader(shards, types := payload_types(shards, sql))
    # A function has one type, so it gives a struct of which the macro takes the field.
    fields = ", ".join(f"{quoted(name)} {sql_type(kind)}" for name, kind in types.items())
    connection.create_function(
        "_payload",
        reader.read,
        [connection.dtype("BIGINT"), connection.dtype("VARCHAR")],
        connection.dtype(f"STRUCT({fields or 'sample_id BIGINT'})"),
        type="arrow",  # type: ignore[call-overload]
        null_handling="special",
    )
    connection.execute(
        "CREATE TEMP MACRO payload(id, name) AS struct_extract(_payload(id, name), name)"
    )
    try:
        yield
    except Exception as error:
        if reader.failure:  # DuckDB would wrap it in a traceback.
            raise reader.failure from None
        if re.search("struct_extract|Could not find key", str(error)):
            known = sorted({c.name for s in shards for c in s.dataset.columns if c.payload})
            raise ShardcatError(
                "payload() takes a sample_id and a column's name in single quotes. The payload "
                f"columns are: {', '.join(map(literal, known)) or 'none'}."
            ) from error
        raise


def payload_types(shards: list[Shard], sql: str) -> dict[str, pa.DataType]:
    """Of the columns that the SQL may name."""
    found: dict[str, list[pa.DataType]] = {}
    for dataset in {shard.dataset.name: shard.dataset for shard in shards}.values():
        for column in (c for c in dataset.columns if literal(c.name) in sql):
            kind = column.arrow_type
            if column.kind == "image" and not pa.types.is_nested(kind):
                kind = pa.large_binary()
            found.setdefault(column.name, []).append(index_type(kind) or TEXT)
    kinds = {name: widen_all(each, False) or TEXT for name, each in found.items()}
    return {name: TEXT if kind == pa.null() else kind for name, kind in kinds.items()}


def as_payload(values: pa.Array, kind: pa.DataType, name: str) -> pa.Array:
    """Text can hold irregular JSON as it was written."""
    values = values if kind == TEXT else plain(values)
    if is_bytes(kind) and is_list(values.type):
        raise ShardcatError(
            f"{name!r} has one file in some rows and a list in others, and payload() gives one "
            "type. Read it with `catalog annotate --function`."
        )
    return conform(values, kind)


class _Reader:
    """SQL asks for rows in any order, so a shard's column is decoded once, into the cache."""

    def __init__(self, shards: list[Shard], types: dict[str, pa.DataType]) -> None:
        self._shards, self._types = {shard.id: shard for shard in shards}, types
        self._column = lru_cache(_OPEN_SHARDS)(self._open)
        self.failure: BaseException | None = None

    def read(self, ids: Any, names: Any) -> pa.Array:
        try:
            wanted, ids = names[0].as_py(), pc.fill_null(ids, -1).to_numpy()
            columns = [
                self._values(ids, name) if name == wanted else pa.nulls(len(ids), kind)
                for name, kind in self._types.items()
            ]
            return pa.StructArray.from_arrays(columns, list(self._types))
        except ShardcatError as error:
            self.failure = error
            raise

    def _values(self, ids: Ints, name: str) -> pa.Array:
        parts, order = [], []
        for shard_id, places in groups(ids >> 32):
            places = np.arange(len(ids))[places]
            shard = self._shards.get(shard_id)
            rows = ids[places] & ROW_MASK
            if shard_id >= 0 and (shard is None or rows.max() >= shard.rows):
                raise ShardcatError(
                    f"payload() got {ids[places].max()}, which is no sample of this catalog. "
                    "Take ids from `samples`."
                )
            batches = self._column(shard_id, name) if shard else []
            for at, some in groups(rows // _ROWS_AT_ONCE):
                order.append(own := places[some])
                parts.append(
                    batches[at][0].take(rows[some] % _ROWS_AT_ONCE)
                    if at < len(batches)
                    else pa.nulls(len(own), self._types[name])
                )
        values = pa.concat_arrays(parts)
        return values if len(parts) == 1 else values.take(np.argsort(np.concatenate(order)))

    def _open(self, shard_id: int, name: str) -> list[pa.RecordBatch]:
        shard, kind = self._shards[shard_id], self._types[name]
        column = next((column for column in shard.dataset.columns if column.name == name), None)
        if column is None or (entry := shard.entries.get(column.part)) is None:
            return []
        entry.check()

        def batches() -> Iterator[pa.RecordBatch]:
            done = 0
            for batch in shard.batches([name], _ROWS_AT_ONCE):
                rows = batch["sample_id"].to_numpy() & ROW_MASK
                places = np.full(_ROWS_AT_ONCE, -1)  # Bad rows keep their places, as nulls.
                places[rows % _ROWS_AT_ONCE] = np.arange(len(rows))
                values = as_payload(batch[name], kind, name).take(pa.array(places, mask=places < 0))
                for _ in range(done, (done := rows[0] // _ROWS_AT_ONCE + 1) - 1):
                    yield pa.record_batch({"": pa.nulls(_ROWS_AT_ONCE, kind)})
                yield pa.record_batch({"": values})

        named = entry.file.path, entry.stamp, entry.file.layout, shard.dataset.options, column.home
        key = storage.digest("payload", named, column.field, str(kind))
        return Cache().get(key, batches).batches()
