"""Arrow IPC, as a file or a stream. It is read in place unless it needs decoding."""

import struct
from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa

from loaders import settings
from loaders.formats import compression
from loaders.formats.base import Chunk, Fields, File, chunk_of, empty_chunk, narrowed

SUFFIXES: tuple[str, ...] = (".arrow", ".arrows", ".feather", ".ipc")

_CHUNK_ROWS = 1 << 16

# Places of fields in the flatbuffer tables of Arrow's Message.fbs.
_MESSAGE_HEADER, _DICTIONARY_DATA, _BATCH_BUFFERS, _BATCH_COMPRESSION = 2, 1, 2, 3


def scan(file: File) -> Iterator[Chunk]:
    content = compression.map_content(file.path)
    layout, size, rows = file.layout, 0, 0
    layout.cached = compression.is_compressed(file.path)
    reader = _reader(file, content)
    yield empty_chunk(reader.schema)
    for batch in _all(reader):
        _validate(batch)
        size += batch.get_total_buffer_size()
        rows += batch.num_rows
        settings.check_unpacked(file.path, max(size, settings.ROW_BYTES * rows), content.size)
        layout.cached = layout.cached or not _lies_in(batch, content)
        for start in range(0, batch.num_rows, _CHUNK_ROWS):
            yield chunk_of(batch.slice(start, _CHUNK_ROWS))
    layout.cache_bytes = size if layout.cached else 0
    if isinstance(reader, pa.RecordBatchReader) and not _has_end_mark(content):
        file.warnings.append(
            f"{file.path} has no end-of-stream mark. Check that it was written to the end."
        )


def batches(file: File, piece: int, fields: Fields) -> Iterator[pa.RecordBatch]:
    for batch in _all(_reader(file, compression.map_content(file.path))):
        batch = narrowed(batch, fields)
        batch.validate()  # Buffers must be as long as they claim: they are read by address.
        yield batch


def _reader(
    file: File, content: pa.Buffer
) -> "pa.ipc.RecordBatchFileReader | pa.RecordBatchReader":
    settings.check_unpacked(file.path, declared_size(content), content.size)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    is_file = content[:6].to_pybytes() == b"ARROW1"
    return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(content, options=options)


def _all(reader: "pa.ipc.RecordBatchFileReader | pa.RecordBatchReader") -> Iterator[pa.RecordBatch]:
    if isinstance(reader, pa.RecordBatchReader):
        yield from reader
    else:
        yield from map(reader.get_batch, range(reader.num_record_batches))


def _validate(batch: pa.RecordBatch) -> None:
    for column in batch.columns:
        # A full check also refuses harmless values, such as a date with a time of day.
        harmless = pa.types.is_temporal(column.type) or pa.types.is_decimal(column.type)
        column.validate(full=not harmless)


def _lies_in(batch: pa.RecordBatch, content: pa.Buffer) -> bool:
    """False for compressed and big-endian batches, which pyarrow has decoded into new memory."""
    return all(
        0 <= buffer.address - content.address < content.size
        for column in batch.columns
        for buffer in column.buffers()
        if buffer is not None and buffer.size
    )


def _has_end_mark(content: pa.Buffer) -> bool:
    starts_modern = content[:4].to_pybytes() == b"\xff" * 4
    mark = b"\xff\xff\xff\xff\0\0\0\0" if starts_modern else b"\0\0\0\0"
    return bool(content[-len(mark) :].to_pybytes() == mark)


def declared_size(content: pa.Buffer) -> int:
    """The memory that compressed buffers claim, which pyarrow tells only by allocating it.

    Damage is left for pyarrow to report.
    """
    start, total = 0, 0
    if content[:6].to_pybytes() == b"ARROW1":
        padding = content[8:72].to_pybytes()
        start = 8 + (len(padding) - len(padding.lstrip(b"\0"))) // 8 * 8
    with suppress(pa.ArrowException, OSError, struct.error):
        for message in pa.ipc.MessageReader.open_stream(content[start:]):
            if message.type == "schema":
                continue
            if (size := _message_size(message)) is not None:
                total += size
            elif message.type == "record batch" and not total:
                break  # A writer compresses all of its batches, or none.
    return total


def _message_size(message: pa.Message) -> int | None:
    data = message.metadata.to_pybytes()
    batch = _field(data, _number("<I", data, 0), _MESSAGE_HEADER)
    if batch and message.type == "dictionary":
        batch = _field(data, batch, _DICTIONARY_DATA)
    if not batch or not _field(data, batch, _BATCH_COMPRESSION):
        return None
    if not (vector := _field(data, batch, _BATCH_BUFFERS)) or (body := message.body) is None:
        return 0
    buffers = struct.iter_unpack("<qq", data[vector + 4 :][: 16 * _number("<I", data, vector)])
    return sum(max(_number("<q", body, offset), 0) for offset, length in buffers if length >= 8)


def _field(data: bytes, table: int, place: int) -> int:
    """Where the table or vector in a table's field starts, or 0 if the field is absent."""
    slots, slot = table - _number("<i", data, table), 4 + 2 * place
    offset = _number("<H", data, slots + slot) if slot < _number("<H", data, slots) else 0
    return offset and table + offset + _number("<I", data, table + offset)


def _number(code: str, data: bytes, at: int) -> int:
    return int(struct.unpack_from(code, data, at)[0])
