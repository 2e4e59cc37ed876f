"""NumPy's `.npy`. A row is an index into the first dimension, or a field set of a record array."""

import math
from collections.abc import Iterator
from tokenize import TokenError
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy_format

from loaders.arrays.columns import Array
from loaders.formats import compression
from loaders.formats.base import Chunk, Fields, File, Format, Subset
from loaders.formats.tensor.arrays import (
    array_batches,
    scan_arrays,
    single_array,
    take_rows,
    window_cut,
)


def scan(file: File) -> Iterator[Chunk]:
    file.layout.cached = compression.is_compressed(file.path)
    return scan_arrays(file, _arrays(file))


def batches(file: File, piece: int, fields: Fields) -> Iterator[pa.RecordBatch]:
    return array_batches(_arrays(file), fields)


def view(content: pa.Buffer) -> Array:
    """The array in a `.npy` file's bytes, without a copy. Bad bytes raise ValueError."""
    stream = pa.BufferReader(content)
    old = npy_format.read_magic(stream) == (1, 0)
    read_header = npy_format.read_array_header_1_0 if old else npy_format.read_array_header_2_0
    try:
        shape, fortran, dtype = read_header(stream)
    except (SyntaxError, TypeError, TokenError) as error:
        raise ValueError("its header is damaged") from error
    if dtype.hasobject:
        raise ValueError("it holds Python objects, which are never unpickled; save plain arrays")
    wanted, present = math.prod(shape) * dtype.itemsize, content.size - stream.tell()
    if present != wanted:
        raise ValueError(f"its header promises {wanted:,} bytes of values but {present:,} follow")
    return np.ndarray(shape, dtype, content, stream.tell(), order="F" if fortran else "C")


def _arrays(file: File) -> dict[str, Array]:
    content = compression.map_content(file.path)
    if content[:6].to_pybytes() != npy_format.MAGIC_PREFIX:
        raise file.bad(
            "has no .npy header", "If it is raw tokens, pass --format bin, --dtype and --window."
        )
    array = view(content)
    if array.dtype.names and array.ndim:
        return {name: array[name] for name in array.dtype.names}
    return single_array(file, array)


def _write(subset: Subset, out: BinaryIO) -> None:
    np.save(out, take_rows(view(compression.map_content(subset.file.path)), subset))


FORMAT = Format(
    name="npy",
    suffixes=(".npy",),
    minor_suffixes=(".npy",),
    magic=rb"\x93NUMPY",
    options=("columns", "window"),
    cut=window_cut,
    scan=scan,
    batches=batches,
    mirror=lambda subset: subset.as_file(_write),
)
