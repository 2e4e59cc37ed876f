"""Arrow IPC, as a file or a stream. It is read in place unless it needs decoding."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from loaders import settings, storage
from loaders.arrays.address import offset_in
from loaders.errors import MachineError, raise_if_machine
from loaders.formats import compression, ray_tensors
from loaders.formats.base import (
    Chunk,
    Fields,
    File,
    Format,
    Outputs,
    Subset,
    chunk_of,
    empty_chunk,
    narrowed,
)
from loaders.formats.shapes import note_tensors, tensor_shapes
from loaders.formats.unpacked_size import declared_size, dictionary_bytes
from loaders.storage.sealed import SEALED, Sealed, SealedMaps, blocks_of, sealed_length

_CHUNK_ROWS = 1 << 16
_END, _LEGACY_END = b"\xff\xff\xff\xff\0\0\0\0", b"\0\0\0\0"


def scan(file: File) -> Iterator[Chunk]:
    content = compression.map_content(file.path, file.lookup)
    layout, size, decoded, rows = file.layout, 0, 0, 0
    layout.cached = compression.is_compressed(file.path, file.lookup)
    if length := sealed_length(content):
        Sealed(file.path, content, length).check_all()
        layout.extra[SEALED], content = length, content[:length]
    reader = _reader(file, content, source := pa.BufferReader(content))
    last = source.tell()
    try:
        empty = empty_chunk(ray_tensors.shaped_schema(reader.schema))
    except KeyError:  # Older releases have no class for intervals of months or days.
        raise MachineError(
            f"{file.path} has a column whose type pyarrow {pa.__version__} cannot give to Python. "
            "Upgrade it: pip install -U pyarrow"
        ) from None
    yield empty
    file.remarks += ray_tensors.unshaped_remarks(file.path, reader.schema)
    has_tensors = ray_tensors.are_in(reader.schema)
    for batch in _all(reader):
        last = source.tell()
        _validate(batch)
        size += batch.get_total_buffer_size()
        decoded += sum(map(dictionary_bytes, batch.columns))
        rows += batch.num_rows
        unpacked = max(size, decoded, settings.ROW_BYTES * rows)
        settings.check_unpacked(file.path, unpacked, content.size)
        file.check_rows(rows)
        layout.cached = layout.cached or not _lies_in(batch, content)
        batch = ray_tensors.shaped(batch) if has_tensors else batch
        for start in range(0, batch.num_rows, _CHUNK_ROWS):
            chunk = chunk_of(batch.slice(start, _CHUNK_ROWS))
            note_tensors(file, tensor_shapes(chunk.values))
            yield chunk
    layout.cache_bytes = size if layout.cached else 0
    if isinstance(reader, pa.RecordBatchReader):
        _check_end(file, content[last : source.tell()], content[source.tell() :])


def batches(
    file: File, piece: int, fields: Fields, guard: SealedMaps | None = None
) -> Iterator[pa.RecordBatch]:
    """A sealed file's fields are checked first, unless a `guard` is to see each read of them."""
    content = compression.map_content(file.path, file.lookup)
    if length := file.layout.extra.get(SEALED):
        (sealed := Sealed(file.path, content, length)).check_parsed()
        wanted = blocks_of(content, (narrowed(b, fields) for b in _all(_reader(file, content))))
        if guard:
            guard.add(sealed, wanted)
        else:
            sealed.check(wanted)
    reader = _reader(file, content)
    has_tensors = ray_tensors.are_in(reader.schema)
    for batch in _all(reader):
        batch = narrowed(batch, fields)
        try:
            batch.validate()  # Buffers must be as long as they claim: they are read by address.
        except pa.ArrowInvalid:
            del batch  # A traceback that printed it could crash.
            if length:
                sealed.check_all()
            raise
        yield ray_tensors.shaped(batch) if has_tensors else batch


def _reader(
    file: File, content: pa.Buffer, source: pa.BufferReader | None = None
) -> "pa.ipc.RecordBatchFileReader | pa.RecordBatchReader":
    """`source` is over the content, for a caller that wants to know how far it has been read."""
    settings.check_unpacked(file.path, declared_size(content), content.size)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    is_file = content[:6].to_pybytes() == b"ARROW1"
    opened = pa.ipc.open_file if is_file else pa.ipc.open_stream
    return opened(content if source is None else source, options=options)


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
        0 <= offset_in(content, buffer) < content.size
        for column in batch.columns
        for buffer in column.buffers()
        if buffer is not None and buffer.size
    )


def _check_end(file: File, end: pa.Buffer, rest: pa.Buffer) -> None:
    """`end` is what was read after a stream's last batch, and `rest` what was left unread.

    pyarrow takes a stream that was cut between batches for a whole one. Writers mark the end when
    they are closed, so only that mark tells the two apart.
    """
    if end[max(end.size - len(_END), 0) :].to_pybytes() not in (_END, _LEGACY_END):
        problem = (
            f"{file.path} has no end-of-stream mark, so rows may be missing from its end. Fetch "
            "it again, or close its writer."
        )
    elif np.frombuffer(rest, np.uint8).any():
        problem = (
            f"{file.path} goes on for {rest.size:,} bytes after the end of its stream, and they "
            "may hold rows. Give each stream a file of its own."
        )
    else:
        return
    if file.options.edition < 3:
        file.warnings.append(problem)
    else:
        file.lacks(problem)


def _is_stream(file: File, head: bytes) -> bool:
    """Streams from before Arrow 0.15 have no marker, and start with the length of their schema."""
    if head[3:4] != b"\0":
        return head.startswith(b"\xff" * 4)
    try:
        pa.ipc.open_stream(storage.map_file(file.path, file.lookup))
    except (pa.ArrowException, OSError) as error:
        raise_if_machine(error, file.path)
        return False
    return True


def _mirror(subset: Subset) -> Outputs:
    files, folder = subset.as_file(_write), os.path.dirname(subset.file.path)
    # `datasets` saves these beside its Arrow files, once for all of them.
    for name in ("dataset_info.json", "state.json"):
        if not storage.exists(f"{folder}/{name}"):
            break
        files[f"{os.path.dirname(subset.name)}/{name}"] = partial(_copy_note, f"{folder}/{name}")
    return files


def _mirror_splits(subsets: Sequence[Subset]) -> Outputs:
    """The `dataset_dict.json` above the splits of a DatasetDict."""
    splits: dict[tuple[str, str], dict[str, None]] = {}
    for subset in subsets:
        home, split = os.path.split(os.path.dirname(subset.name))
        source = os.path.dirname(os.path.dirname(subset.file.path))
        splits.setdefault((source, home), {})[split] = None
    return {
        f"{home}/dataset_dict.json": methodcaller("write_text", json.dumps({"splits": list(names)}))
        for (source, home), names in splits.items()
        if home and storage.exists(f"{source}/dataset_dict.json")
    }


def _write(subset: Subset, out: BinaryIO) -> None:
    reader = _reader(subset.file, compression.map_content(subset.file.path, subset.file.lookup))
    new = pa.ipc.new_stream if isinstance(reader, pa.RecordBatchReader) else pa.ipc.new_file
    if ray_tensors.are_in(reader.schema):
        subset = replace(subset, read_all=partial(_all, reader))
    with new(out, reader.schema) as writer:
        for batch in filter(len, subset.batches()):
            writer.write_batch(pa.RecordBatch.from_arrays(batch.columns, schema=reader.schema))


def _copy_note(source: str, target: Path) -> None:
    with storage.open_file(source) as file:
        content = file.read()
    if source.endswith("state.json"):
        # `datasets` keys its caches by this, and the rows are no longer the same.
        content = json.dumps(json.loads(content) | {"_fingerprint": os.urandom(8).hex()}).encode()
    target.write_bytes(content)


FORMAT = Format(
    name="arrow",
    suffixes=(".arrow", ".arrows", ".feather", ".ipc"),
    magic=rb"ARROW1\0\0",
    guess=_is_stream,
    scan=scan,
    batches=batches,
    mirror=_mirror,
    mirror_index=_mirror_splits,
)
