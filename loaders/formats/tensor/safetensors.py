"""safetensors: a JSON header, then the tensors. A row is an index into dimension 0 of each.

The library's numpy reader copies each tensor and lacks bfloat16, so the file is mapped here.
"""

import json
import math
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa

from loaders.arrays.columns import BFLOAT16, Array
from loaders.errors import reason
from loaders.formats import compression
from loaders.formats.base import Chunk, Fields, File, Format, Subset
from loaders.formats.tensor.arrays import (
    array_batches,
    named_arrays,
    scan_tensors,
    take_rows,
    window_cut,
)
from loaders.formats.tensor.records import content_of

_METADATA = "__metadata__"
_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16,
    "C64": np.dtype("<c8"),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{k.upper()}{8 * size}": np.dtype(f"<{k}{size}") for k in "iu" for size in (1, 2, 4, 8)},
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class _Tensor(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def scan(file: File) -> Iterator[Chunk]:
    file.layout.cached = compression.is_named(file.path)
    return scan_tensors(file, named_arrays(file, _load(file)[0]))


def batches(file: File, piece: int, fields: Fields) -> Iterator[pa.RecordBatch]:
    return array_batches(named_arrays(file, _load(file)[0]), fields)


def _load(file: File) -> tuple[dict[str, Array], Any]:
    """The tensors by name, and the file's metadata."""
    content = content_of(file)
    first = 8 + int.from_bytes(memoryview(content)[:8], "little")
    try:
        header = msgspec.json.decode(memoryview(content)[8:first], type=dict[str, Any])
        metadata = header.pop(_METADATA, None)
        tensors = msgspec.convert(header, dict[str, _Tensor])
    except (ValueError, RecursionError) as error:
        raise file.bad(f"has no whole safetensors header ({reason(error)})") from error
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda pair: pair[1].data_offsets):
        if tensor.dtype not in _DTYPES:
            raise file.bad(f"holds {name!r} as {tensor.dtype}", "Save it in a usual dtype.")
        size = math.prod(tensor.shape) * _DTYPES[tensor.dtype].itemsize
        if tensor.data_offsets != (end, end + size) or min(tensor.shape, default=0) < 0:
            raise file.bad(f"has a damaged header: the offsets of {name!r} do not fit its shape")
        end += size
    if first + end != content.size:
        raise file.bad(
            f"has {content.size:,} bytes, but its header promises {first + end:,}",
            "Fetch or write it again.",
        )
    arrays: dict[str, Array] = {
        name: np.ndarray(t.shape, _DTYPES[t.dtype], content, first + t.data_offsets[0])
        for name, t in tensors.items()
    }
    return arrays, metadata


def _write(subset: Subset, out: BinaryIO) -> None:
    arrays, metadata = _load(subset.file)
    arrays = {name: take_rows(a, subset) if a.ndim else a for name, a in arrays.items()}
    header, end = {_METADATA: metadata} if metadata else {}, 0
    for name, array in arrays.items():
        span = end, (end := end + array.nbytes)
        header[name] = {"dtype": _NAMES[array.dtype], "shape": array.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    out.write(len(text).to_bytes(8, "little") + text)
    for array in arrays.values():
        out.write(array.tobytes())


FORMAT = Format(
    name="safetensors",
    suffixes=(".safetensors",),
    is_last_resort=True,
    is_raw=True,
    options=("columns", "window"),
    cut=window_cut,
    scan=scan,
    batches=batches,
    mirror=lambda subset: subset.as_file(_write, by_name=True),
)
