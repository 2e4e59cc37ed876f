"""Raw token streams, cut into windows."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from loaders.columns import Array
from loaders.formats.arrays import array_batches, scan_arrays, single_array
from loaders.formats.base import Chunk, Fields, File
from loaders.formats.compression import SUFFIXES as PACKED
from loaders.formats.compression import map_content
from loaders.storage import map_file

SUFFIXES: tuple[str, ...] = (".bin",)

_HEADER_BYTES = 1024
_HEADER_MAGIC = (20240520, 20240801)


def scan(file: File) -> Iterator[Chunk]:
    return scan_arrays(file, _arrays(file))


def batches(file: File, piece: int, fields: Fields) -> Iterator[pa.RecordBatch]:
    return array_batches(_arrays(file), fields)


def _arrays(file: File) -> dict[str, Array]:
    if not file.options.dtype or not file.options.window:
        raise file.bad("is raw bytes", "Say what they are, as in --dtype uint16 --window 2048.")
    # By name alone: tokens can happen to start with a compressor's magic bytes.
    file.layout.cached |= (packed := file.path.lower().endswith(PACKED))
    content = (map_content if packed else map_file)(file.path)
    dtype = np.dtype(file.options.dtype)
    if content.size % dtype.itemsize:
        raise file.bad(
            f"has {content.size:,} bytes, which is no whole number of {dtype} values",
            "Check --dtype, and that the file is complete.",
        )
    return single_array(file, np.frombuffer(_past_header(file, content, dtype.itemsize), dtype))


def _past_header(file: File, content: pa.Buffer, width: int) -> pa.Buffer:
    """llm.c and nanoGPT forks start with 256 int32: a magic number, a version, a token count."""
    if content.size < _HEADER_BYTES:
        return content
    magic, _, count, *padding = np.frombuffer(content, "<i4", _HEADER_BYTES // 4).tolist()
    if magic not in _HEADER_MAGIC or any(padding):
        return content
    if count * width != content.size - _HEADER_BYTES:
        raise file.bad(
            f"has a header that promises {count:,} tokens, "
            f"but {(content.size - _HEADER_BYTES) // width:,} follow",
            "Check --dtype, and that the file is complete.",
        )
    return content[_HEADER_BYTES:]
