"""Write some rows of a file in that file's own format. Rows are sorted, and may repeat."""

import bz2
import csv
import gzip
import io
import lzma
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from loaders import formats, storage
from loaders.arrays.codes import ranks_among_equals
from loaders.arrays.columns import Array, Ints
from loaders.formats import compression
from loaders.formats.base import RecordFormat
from loaders.formats.tar import walk
from loaders.formats.tensor import bin as raw
from loaders.formats.tensor import npy
from loaders.formats.text.lines import open_utf8
from loaders.read.shard_file import ShardFile
from loaders.storage import reading
from loaders.storage.cache import Cache


def write_subset(entry: ShardFile, rows: Ints, target: Path) -> None:
    entry.check(Cache())
    with _compressed_like(entry, target) as out:
        _WRITERS[entry.format](entry, rows, out)


def save_array(array: Array, target: Path) -> None:
    with target.open("wb") as out:
        np.save(out, array)


def copy_numbers(rows: Ints) -> list[int]:
    """0 for a row's first appearance, 1 for its first repeat, and so on."""
    return list(ranks_among_equals(rows).tolist())


def record_format(entry: ShardFile) -> RecordFormat:
    module = formats.get(entry.format)
    assert isinstance(module, RecordFormat)
    return module


def records(entry: ShardFile, rows: Ints) -> Iterator[bytes]:
    for batch in _batches(entry, rows):
        yield from batch[0].to_pylist() if batch.num_rows else ()


def _batches(entry: ShardFile, rows: Ints) -> Iterator[pa.RecordBatch]:
    start = 0
    for piece in range(len(entry.file.layout.pieces)):
        for batch in entry.piece_batches(piece, None):
            first, end = rows.searchsorted([start, start + batch.num_rows])
            yield batch.take(rows[first:end] - start)
            start += batch.num_rows


@contextmanager
def _compressed_like(entry: ShardFile, target: Path) -> Iterator[Any]:
    source = entry.file.path
    # Raw tokens may start with any bytes, so there the name decides.
    is_packed = (
        formats.is_packed(source) if entry.format == "bin" else compression.is_compressed(source)
    )
    head = storage.read_range(source, 0, 1) if is_packed else b""
    with target.open("wb") as file:
        if not head:
            yield file
            return
        with _packer(head, file) as packed:
            yield packed


def _packer(first_byte: bytes, file: BinaryIO) -> Any:
    if first_byte == b"\x1f":
        return gzip.GzipFile("", "wb", 6, file, mtime=0)
    if first_byte == b"B":
        return bz2.BZ2File(file, "wb")
    if first_byte == b"\xfd":
        return lzma.LZMAFile(file, "wb")
    return pa.CompressedOutputStream(file, "zstd")


def _first_text(entry: ShardFile) -> bytes:
    with open_utf8(entry.file) as (stream, _):
        return stream.read(1 << 16).lstrip()


def _write_jsonl(entry: ShardFile, rows: Ints, out: BinaryIO) -> None:
    first = next(records(entry, np.arange(min(entry.rows, 1))), b"").lstrip()
    head = _first_text(entry)
    if head.startswith(b"[") and not head.startswith(first[: len(head)] or b"\0"):
        out.write(b"[\n" + b",\n".join(records(entry, rows)) + b"\n]\n")
        return
    for batch in _batches(entry, rows):
        out.write(b"".join(record + b"\n" for record in batch[0].to_pylist()))


def _tsv_header(entry: ShardFile) -> bytes:
    return b"" if entry.file.options.columns else _first_text(entry).partition(b"\n")[0] + b"\n"


def _write_tsv(entry: ShardFile, rows: Ints, out: BinaryIO) -> None:
    out.write(_tsv_header(entry))
    for record in records(entry, rows):
        out.write(record + b"\n")


def write_line_index(entry: ShardFile, rows: Ints, target: Path) -> None:
    sizes = [len(_tsv_header(entry)), *(len(record) + 1 for record in records(entry, rows))]
    target.write_text("".join(f"{offset}\n" for offset in np.cumsum(sizes)[:-1]))


def _write_csv(entry: ShardFile, rows: Ints, out: BinaryIO) -> None:
    for number, batch in enumerate(_batches(entry, rows)):
        writer = csv.writer(text := io.StringIO())
        if not number and not entry.file.options.columns:
            writer.writerow(batch.schema.names)
        writer.writerows(zip(*batch.to_pydict().values(), strict=True))
        out.write(text.getvalue().encode())


def _write_tar(entry: ShardFile, rows: Ints, out: BinaryIO) -> None:
    for record, copy in zip(records(entry, rows), copy_numbers(rows), strict=True):
        if copy:  # WebDataset takes a key twice in a row for a fault.
            key = record_format(entry).parse(record, (), entry.file)["key"]
            record = b"".join(
                walk.pack(f"{key}_copy{copy}{m.name[len(key) :]}", walk.content(record, m))
                for m in walk.walk(record)[0]
            )
        out.write(record)
    out.write(bytes(2 * walk.BLOCK))


def _write_parquet(entry: ShardFile, rows: Ints, out: BinaryIO) -> None:
    import pyarrow.parquet as pq

    with reading(entry.file.path, entry.format):
        schema = pq.read_schema(pa.BufferReader(compression.map_content(entry.file.path)))
    with pq.ParquetWriter(out, schema, compression="zstd") as writer:
        held: list[pa.RecordBatch] = []
        for batch in _batches(entry, rows):
            held.append(pa.RecordBatch.from_arrays(batch.columns, schema=schema))
            if sum(batch.nbytes for batch in held) > 64 << 20:
                writer.write_table(pa.Table.from_batches(held))
                held = []
        if sum(map(len, held)):
            writer.write_table(pa.Table.from_batches(held))


def _write_arrow(entry: ShardFile, rows: Ints, out: BinaryIO) -> None:
    content = compression.map_content(entry.file.path)
    is_file = content[:6].to_pybytes() == b"ARROW1"
    schema = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(content).schema
    with (pa.ipc.new_file if is_file else pa.ipc.new_stream)(out, schema) as writer:
        for batch in filter(len, _batches(entry, rows)):
            writer.write_batch(pa.RecordBatch.from_arrays(batch.columns, schema=schema))


def _windows(entry: ShardFile, array: Array, rows: Ints) -> Array:
    window = entry.file.options.window
    if not window:
        return array[rows]
    return array[: entry.rows * window].reshape(-1, window)[rows].reshape(-1)


def _write_npy(entry: ShardFile, rows: Ints, out: BinaryIO) -> None:
    array = _windows(entry, npy.view(compression.map_content(entry.file.path)), rows)
    np.save(out, array)


def _write_bin(entry: ShardFile, rows: Ints, out: BinaryIO) -> None:
    header, values = raw.split(entry.file)
    header, values = header.copy(), _windows(entry, values, rows)
    header[raw.COUNT_WORD : raw.COUNT_WORD + 1] = len(values)
    out.write(header.tobytes() + values.tobytes())


def _write_pt(entry: ShardFile, rows: Ints, out: BinaryIO) -> None:
    import torch

    window = entry.file.options.window

    def subset(value: Any, top: bool) -> Any:
        if isinstance(value, dict):
            return {key: subset(item, False) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(
                [subset(v, False) for v in value] if top else [value[r] for r in rows]
            )
        if not isinstance(value, torch.Tensor) or not value.ndim:
            return value
        if top and window:
            return value.detach()[: entry.rows * window].reshape(-1, window)[rows].reshape(-1)
        return value.detach()[rows]

    with compression.open_content(entry.file.path) as content:
        content.seek(0)
        loaded = torch.load(content, map_location="cpu", weights_only=True)
    torch.save(subset(loaded, True), out)


_WRITERS: dict[str, Callable[[ShardFile, Ints, BinaryIO], None]] = {
    "jsonl": _write_jsonl,
    "tsv": _write_tsv,
    "csv": _write_csv,
    "tar": _write_tar,
    "parquet": _write_parquet,
    "arrow": _write_arrow,
    "npy": _write_npy,
    "bin": _write_bin,
    "pt": _write_pt,
}
