"""Parquet. It has no random access, so row groups are read through the cache."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import BinaryIO, TypeAlias

import numpy as np
import pyarrow as pa

from loaders import settings, storage
from loaders.arrays.columns import Ints, is_list
from loaders.arrays.subset import without_views
from loaders.formats import compression, int96, ray_tensors
from loaders.formats.base import (
    Chunk,
    Fields,
    File,
    Format,
    Subset,
    chunk_of,
    empty_chunk,
    narrowed,
)
from loaders.formats.shapes import note_tensors, tensor_shapes
from loaders.formats.unpacked_size import USUAL_GROWTH, RowGroupSizes
from loaders.media.sniff import may_be_image
from loaders.storage.paths import is_url

_PIECE_BYTES = 16 << 20  # Smaller row groups share a cache entry, since each entry costs a map.
_BATCH_ROWS, _BATCH_BYTES = 1 << 16, 16 << 20
_GROUP_BYTES = 64 << 20
_PAYLOAD_BYTES = 256
_FOOTER_BYTES = 64 << 10  # pyarrow fetches this much of the end anyway.
_Found: TypeAlias = tuple[int, int, dict[str, list[Sequence[int]]]]
"""A chunk's row group, its decoded bytes, and the shapes of its tensors."""


def scan(file: File) -> Iterator[Chunk]:
    layout = file.layout
    layout.cached = True
    first_groups, rows, piece_bytes = [0], 0, 0
    metadata = _open(file, content := _content(file)).metadata
    file.check_rows(metadata.num_rows)
    int96.choose_unit(file, content, metadata)
    with _open(file, content, metadata) as parquet:
        stored = storage.stat(file.path, file.lookup).size
        schema = ray_tensors.shaped_schema(parquet.schema_arrow)
        yield empty_chunk(schema)
        file.remarks += ray_tensors.unshaped_remarks(file.path, schema)
        unread = _remote_payload(file, parquet)
        if is_url(file.path):
            layout.extra["unread"] = list(unread)
        file.remarks += [
            f"{name!r} was not fetched from remote Parquet, so a query of its length is refused."
            for name in unread
        ]
        _check_decoded_size(file, parquet, RowGroupSizes(parquet, content, unread), stored)
        idle, last = [parquet], 0

        def decode(group: int) -> Iterator[tuple[Chunk, _Found]]:
            """A reader is not for two threads at once, and one of many columns is slow to make."""
            try:
                reader = idle.pop()
            except IndexError:
                reader = _reader(file, content, metadata)
            yield from _chunks_in(file, reader, group, schema, unread)
            idle.append(reader)

        for chunk, (group, size, shapes) in file.decode_all(decode, range(metadata.num_row_groups)):
            if group != last and piece_bytes >= _PIECE_BYTES:
                first_groups.append(group)
                layout.pieces.append(rows)
                piece_bytes = 0
            note_tensors(file, shapes)
            last, rows, piece_bytes = group, rows + chunk.rows, piece_bytes + size
            layout.cache_bytes += size
            settings.check_unpacked(file.path, layout.cache_bytes, stored)
            yield chunk
    if len(first_groups) > 1:
        layout.extra["groups"] = first_groups


def _chunks_in(
    file: File,
    parquet: "pa.parquet.ParquetFile",
    group: int,
    schema: pa.Schema,
    unread: dict[str, float],
) -> Iterator[tuple[Chunk, _Found]]:
    wanted = [name for name in schema.names if name not in unread] if unread else None
    has_tensors = ray_tensors.are_in(parquet.schema_arrow)
    for batch in _read_group(file, parquet, group, wanted):
        batch = ray_tensors.shaped(batch) if has_tensors else batch
        shapes = tensor_shapes((chunk := chunk_of(batch)).values)
        chunk.stored = None if unread else partial(narrowed, batch, None)
        chunk = _with_unread(chunk, schema, unread)
        size = batch.get_total_buffer_size() + sum(chunk.unread.values())
        yield chunk, (group, size, shapes)


def batches(file: File, piece: int, fields: Fields) -> Iterator[pa.RecordBatch]:
    with _open(file) as parquet:
        bounds = [*file.layout.extra.get("groups", [0]), parquet.num_row_groups]
        yield from _fields_in(file, parquet, range(bounds[piece], bounds[piece + 1]), fields)


def batches_with(file: File, rows: Ints, fields: Fields) -> Iterator[tuple[int, pa.RecordBatch]]:
    with _open(file) as parquet:
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        bounds = np.cumsum([0, *(group.num_rows for group in groups)])
        for group in np.unique(bounds.searchsorted(rows, "right") - 1).tolist():
            start, last = int(bounds[group]), rows[rows.searchsorted(bounds[group + 1]) - 1]
            for batch in _fields_in(file, parquet, [group], fields):
                yield start, batch
                if (start := start + batch.num_rows) > last:
                    break


def _fields_in(
    file: File, parquet: "pa.parquet.ParquetFile", groups: Iterable[int], fields: Fields
) -> Iterator[pa.RecordBatch]:
    names = parquet.schema_arrow.names
    wanted = [name for name in names if name in fields] if _are_plain(names) and fields else None
    has_tensors = ray_tensors.are_in(parquet.schema_arrow)
    for group in groups:
        for batch in _read_group(file, parquet, group, wanted):
            batch = narrowed(batch, fields)
            yield ray_tensors.shaped(batch) if has_tensors else batch


def _stored_batches(file: File) -> Iterator[pa.RecordBatch]:
    with storage.reading(file.path, "parquet"), _open(file) as parquet:
        for group in range(parquet.num_row_groups):
            yield from _read_group(file, parquet, group, None)


def _are_plain(names: list[str]) -> bool:
    """pyarrow takes names as dotted paths, and a repeated name as all its columns."""
    return len(set(names)) == len(names) and not any("." in name for name in names)


def _remote_payload(file: File, parquet: "pa.parquet.ParquetFile") -> dict[str, float]:
    """The columns of an object that a scan need not fetch, with their mean bytes a row."""
    if not is_url(file.path) or file.choice is None or not _are_plain(parquet.schema_arrow.names):
        return {}
    sizes, rows = Counter[str](), 0
    for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
        rows += group.num_rows
        for column in map(group.column, range(group.num_columns)):
            sizes[column.path_in_schema.partition(".")[0]] += column.total_uncompressed_size
    means = {name: size / rows for name, size in sizes.items() if rows}
    return {
        name: mean
        for name, mean in means.items()
        # Lists of integers are fetched, as their lengths are likely to be the token counts.
        if mean > _PAYLOAD_BYTES
        and file.choice(name) is not False
        and not _lists_integers(parquet, name)
        and not pa.types.is_primitive(parquet.schema_arrow.field(name).type)
        and (file.choice(name) or sizes[name] > _FOOTER_BYTES)
    }


def _lists_integers(parquet: "pa.parquet.ParquetFile", name: str) -> bool:
    kind = parquet.schema_arrow.field(name).type
    return is_list(kind) and bool(pa.types.is_integer(kind.value_type))


def _with_unread(chunk: Chunk, schema: pa.Schema, unread: dict[str, float]) -> Chunk:
    for name, mean in unread.items():
        kind = schema.field(name).type
        chunk.values[name], chunk.unread[name] = pa.nulls(chunk.rows, kind), int(mean * chunk.rows)
        if may_be_image(kind):
            chunk.kinds[name] = "image?"
    return chunk


def _check_decoded_size(
    file: File, parquet: "pa.parquet.ParquetFile", sizes: RowGroupSizes, stored: int
) -> None:
    """Refuse what decodes to too much, and read in smaller batches what decodes to a lot."""
    total, extra = 0, file.layout.extra
    for group in range(parquet.num_row_groups):
        about, size = parquet.metadata.row_group(group), sizes.at_least(group)
        settings.check_unpacked(file.path, total := total + size, stored)
        if size > USUAL_GROWTH * max(about.total_byte_size, _BATCH_BYTES):
            rows = about.num_rows * _BATCH_BYTES // size
            extra["batch_rows"] = min(rows, extra.get("batch_rows", _BATCH_ROWS))


def _content(file: File) -> pa.NativeFile:
    if is_url(file.path) and not compression.is_compressed(file.path, file.lookup):
        return storage.open_ranges(file.path, file.lookup)
    return pa.BufferReader(compression.map_content(file.path, file.lookup))


def _open(
    file: File,
    content: pa.NativeFile | None = None,
    metadata: "pa.parquet.FileMetaData | None" = None,
) -> "pa.parquet.ParquetFile":
    content = _content(file) if content is None else content
    parquet = _reader(file, content, metadata)
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    declared = sum(
        max(group.total_byte_size, settings.ROW_BYTES * group.num_rows) for group in groups
    )
    settings.check_unpacked(file.path, declared, content.size())
    return parquet


def _reader(
    file: File, content: pa.NativeFile, metadata: "pa.parquet.FileMetaData | None"
) -> "pa.parquet.ParquetFile":
    import pyarrow.parquet as pq

    return pq.ParquetFile(
        content,
        metadata=metadata,
        page_checksum_verification=True,
        pre_buffer=False,
        coerce_int96_timestamp_unit=file.layout.extra.get(int96.UNIT),
    )


def _read_group(
    file: File, parquet: "pa.parquet.ParquetFile", group: int, columns: list[str] | None
) -> Iterator[pa.RecordBatch]:
    about = parquet.metadata.row_group(group)
    most = file.layout.extra.get("batch_rows", _BATCH_ROWS)
    rows = max(1, min(most, about.num_rows * _BATCH_BYTES // max(about.total_byte_size, 1)))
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


def _write(subset: Subset, out: BinaryIO) -> None:
    import pyarrow.parquet as pq

    with storage.reading(subset.file.path, "parquet"), _open(subset.file) as parquet:
        schema = parquet.schema_arrow
    if ray_tensors.are_in(schema):
        subset = replace(subset, read_all=partial(_stored_batches, subset.file))
    # pyarrow cannot write views inside lists.
    schema = pa.schema([f.with_type(without_views(f.type)) for f in schema], schema.metadata)
    with pq.ParquetWriter(out, schema, compression="zstd") as writer:
        held: list[pa.RecordBatch] = []
        for batch in subset.batches():
            held.append(pa.RecordBatch.from_arrays(batch.columns, schema=schema))
            if sum(batch.nbytes for batch in held) > _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(held))
                held = []
        if sum(map(len, held)):
            writer.write_table(pa.Table.from_batches(held))


FORMAT = Format(
    name="parquet",
    suffixes=(".parquet", ".pq", ".parq"),
    magic=rb"PAR[1E]",
    scan=scan,
    scans_in_parts=True,
    streams=True,
    batches=batches,
    batches_with=batches_with,
    mirror=lambda subset: subset.as_file(_write),
)
