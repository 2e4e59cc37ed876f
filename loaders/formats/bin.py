"""Raw token streams with no header, cut into windows."""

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
    return single_array(file, np.frombuffer(content, dtype))
