"""Parquet. It has no random access, so row groups are read through the cache."""

from collections.abc import Iterator

import pyarrow as pa

from loaders import limits, storage
from loaders.formats import compression
from loaders.formats.base import Chunk, Fields, File, chunk_of, empty_chunk, narrowed

SUFFIXES: tuple[str, ...] = (".parquet", ".pq", ".parq")

_PIECE_BYTES = 16 << 20  # Smaller row groups share a cache entry, since each entry costs a map.
_BATCH_BYTES = 16 << 20


def scan(file: File) -> Iterator[Chunk]:
    layout = file.layout
    layout.cached = True
    first_groups, rows, piece_bytes = [0], 0, 0
    with _open(file) as parquet:
        stored = storage.stat(file.path).size
        yield empty_chunk(parquet.schema_arrow)
        _note_wrapped_times(file, parquet)
        for group in range(parquet.num_row_groups):
            if piece_bytes >= _PIECE_BYTES and parquet.metadata.row_group(group).num_rows:
                first_groups.append(group)
                layout.pieces.append(rows)
                piece_bytes = 0
            for batch in _read_group(parquet, group, None):
                rows += batch.num_rows
                piece_bytes += (size := batch.get_total_buffer_size())
                layout.cache_bytes += size
                limits.check_unpacked(file.path, layout.cache_bytes, stored)
                yield chunk_of(batch)
    if len(first_groups) > 1:
        layout.extra["groups"] = first_groups


def batches(file: File, piece: int, fields: Fields) -> Iterator[pa.RecordBatch]:
    with _open(file) as parquet:
        bounds = [*file.layout.extra.get("groups", [0]), parquet.num_row_groups]
        names = parquet.schema_arrow.names
        # pyarrow takes names as dotted paths, and a repeated name as all its columns.
        plain = len(set(names)) == len(names) and not any("." in name for name in names)
        wanted = [name for name in names if name in fields] if plain and fields else None
        for group in range(bounds[piece], bounds[piece + 1]):
            for batch in _read_group(parquet, group, wanted):
                yield narrowed(batch, fields)


def _note_wrapped_times(file: File, parquet: "pa.parquet.ParquetFile") -> None:
    """pyarrow reads Spark's INT96 times as nanoseconds, which wrap around outside 1677 to 2262."""
    for column in parquet.schema:
        if column.physical_type == "INT96" and column.path in parquet.schema_arrow.names:
            with _open(file, "ms") as coarse:
                times = coarse.read([column.path]).column(0).drop_null().cast(pa.int64())
            if (abs(times.to_numpy()) > 2**63 // 10**6).any():
                file.warnings.append(
                    f"{file.path} has times outside the years 1677 to 2262 in {column.path!r}, "
                    "and they read wrongly. Rewrite them as INT64 timestamps."
                )


def _open(file: File, int96_unit: str | None = None) -> "pa.parquet.ParquetFile":
    import pyarrow.parquet as pq

    content = compression.map_content(file.path)
    parquet = pq.ParquetFile(
        pa.BufferReader(content),
        page_checksum_verification=True,
        pre_buffer=False,
        coerce_int96_timestamp_unit=int96_unit,
    )
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    declared = sum(
        max(group.total_byte_size, limits.ROW_BYTES * group.num_rows) for group in groups
    )
    limits.check_unpacked(file.path, declared, content.size)
    return parquet


def _read_group(
    parquet: "pa.parquet.ParquetFile", group: int, columns: list[str] | None
) -> Iterator[pa.RecordBatch]:
    about = parquet.metadata.row_group(group)
    rows = max(1, min(1 << 16, about.num_rows * _BATCH_BYTES // max(about.total_byte_size, 1)))
    done = 0
    while True:
        position = 0
        try:
            for batch in parquet.iter_batches(rows, [group], columns, use_threads=False):
                position += batch.num_rows
                if position > done:
                    yield batch.slice(max(0, batch.num_rows - (position - done)))
                    done = position
            return
        except pa.ArrowNotImplementedError:
            # A dictionary can hide over 2 GB in a nested column, which fits no single batch.
            if rows == 1:
                raise
            rows = max(1, rows // 16)
