"""Raw token streams, cut into windows."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from loaders.arrays.columns import Array
from loaders.formats.base import Chunk, Fields, File
from loaders.formats.compression import SUFFIXES as PACKED
from loaders.formats.compression import map_content
from loaders.formats.tensor.arrays import array_batches, scan_arrays, single_array
from loaders.storage import map_file

SUFFIXES: tuple[str, ...] = (".bin",)

COUNT_WORD = 2
_HEADER_WORDS = 256
_HEADER_MAGIC = (20240520, 20240801)


def scan(file: File) -> Iterator[Chunk]:
    return scan_arrays(file, _arrays(file))


def batches(file: File, piece: int, fields: Fields) -> Iterator[pa.RecordBatch]:
    return array_batches(_arrays(file), fields)


def split(file: File) -> tuple[Array, Array]:
    """The words of the file's header, if it has one, and all the values after it."""
    if not file.options.dtype:
        raise file.bad("is raw bytes", "Say what they are, as in --dtype uint16 --window 2048.")
    if not file.options.window:
        raise file.bad("is one stream of tokens", "Cut it into rows, as in --window 2048.")
    # By name alone: tokens can happen to start with a compressor's magic bytes.
    file.layout.cached |= (packed := file.path.lower().endswith(PACKED))
    content = (map_content if packed else map_file)(file.path)
    dtype = np.dtype(file.options.dtype)
    if content.size % dtype.itemsize:
        raise file.bad(
            f"has {content.size:,} bytes, which is no whole number of {dtype} values",
            "Check --dtype, and that the file is complete.",
        )
    header = _header(content)
    values = np.frombuffer(content[header.nbytes :], dtype)
    if len(header) and header[COUNT_WORD] != len(values):
        raise file.bad(
            f"has a header that promises {header[COUNT_WORD]:,} tokens, but {len(values):,} follow",
            "Check --dtype, and that the file is complete.",
        )
    return header, values


def _arrays(file: File) -> dict[str, Array]:
    return single_array(file, split(file)[1])


def _header(content: pa.Buffer) -> Array:
    """llm.c and nanoGPT forks start with 256 int32: a magic number, a version, a token count."""
    words = np.frombuffer(content, "<i4", _HEADER_WORDS * (content.size >= 4 * _HEADER_WORDS))
    is_header = len(words) and words[0] in _HEADER_MAGIC and not words[COUNT_WORD + 1 :].any()
    return words if is_header else words[:0]
