"""The encodings of MDS values. Each decodes one value, and the common ones a whole batch too."""

import io
import math
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np

from loaders import settings
from loaders.arrays.address import Form, Ranges
from loaders.arrays.columns import Array, Found, Ints
from loaders.formats.text import json_decode

_BYTE = np.dtype(np.uint8)
_DTYPES: dict[int, np.dtype[Any]] = {
    8 * size + offset: np.dtype(f"<{kind}{size}")
    for offset, kind in enumerate("uif")
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
}
"""By the byte that stands for each in an `ndarray`."""
_BY_NAME = {dtype.name: dtype for dtype in _DTYPES.values()}


@dataclass(frozen=True)
class Encoding:
    decode: Callable[[bytes], Any]
    """Bad bytes raise ValueError."""
    together: Callable[[Ranges], Found | None] = lambda values: None
    """The same for a batch, or None to leave it to `decode`."""
    kind: Literal["image", "tensor"] | None = None


def encoding_of(text: str) -> Encoding | None:
    """None for one that is not read."""
    name, *details = text.split(":")
    if name == "ndarray":
        if not re.fullmatch(rf"ndarray(:({'|'.join(_BY_NAME)})(:\d+(,\d+)*)?)?:?", text):
            return None
        dtype_name, extents, *_ = *details, "", ""
        dtype = _BY_NAME.get(dtype_name)
        shape = tuple(map(int, extents.split(","))) if extents else None
        return Encoding(partial(_array, dtype, shape), partial(_arrays, dtype, shape), "tensor")
    if (dtype := _BY_NAME.get("int64" if name == "int" else name)) is not None:
        return Encoding(partial(_number, dtype), partial(_numbers, dtype))
    return _PLAIN.get(name)


def numbers_at(values: Ranges, at: Ints | int, dtype: np.dtype[Any], *shape: int) -> Array:
    """The numbers that lie this far into each value."""
    starts = np.zeros(len(values), np.int64) + at
    ends = starts + dtype.itemsize * math.prod(shape)
    return np.asarray(values.within(starts, ends, Form("array", dtype, shape)).copy())


def _unpack(layout: str, value: bytes, at: int = 0) -> tuple[int, ...]:
    try:
        return struct.unpack_from(layout, value, at)
    except struct.error:
        raise ValueError("a value is cut short") from None


def _as(form: Form, values: Ranges, starts: Ints | int = 0) -> Ranges:
    ends = values.lengths
    return values.within(np.zeros_like(ends) + starts, ends, form)


def _number(dtype: np.dtype[Any], value: bytes) -> Any:
    return np.frombuffer(value, dtype).item()


def _numbers(dtype: np.dtype[Any], values: Ranges) -> Array:
    numbers = np.asarray(_as(Form("array", dtype, ()), values).copy())
    return numbers.astype(np.float32) if dtype == np.float16 else numbers  # As SQL holds it.


def _array(dtype: np.dtype[Any] | None, shape: tuple[int, ...] | None, value: bytes) -> Array:
    """What the encoding leaves open comes first: the dtype, then the rank and the shape."""
    at = 0
    if dtype is None:
        (code,), at = _unpack("B", value), 1
        if (dtype := _DTYPES.get(code)) is None:
            raise ValueError(f"{code} is no code of a dtype")
    if shape is None:
        rank, width = divmod(_unpack("B", value, at)[0], 4)
        shape = _unpack(f"<{rank}{'BHIQ'[width]}", value, at + 1)
        at += 1 + (rank << width)
    if not shape:
        raise ValueError("an array has no shape")
    return np.frombuffer(value[at:], dtype).reshape(shape).copy()


def _arrays(
    dtype: np.dtype[Any] | None, shape: tuple[int, ...] | None, values: Ranges
) -> Ranges | None:
    """Arrays of a fixed shape, or vectors of one dtype."""
    at = 0
    if dtype is None:
        codes, at = numbers_at(values, 0, _BYTE), 1
        if (dtype := _DTYPES.get(codes[0])) is None or np.count_nonzero(codes != codes[0]):
            return None
    if shape is not None:
        return _as(Form("array", dtype, shape), values, at)
    heads = numbers_at(values, at, _BYTE).astype(np.int64)
    if np.count_nonzero(heads >> 2 != 1):
        return None
    widths, counts = 1 << (heads & 3), np.zeros_like(heads)
    for place in range(widths.max()):
        digits = numbers_at(values, at + np.minimum(place + 1, widths), _BYTE)
        counts += digits * (place < widths) * np.int64(256) ** place
    vectors = _as(Form("array", dtype), values, at + 1 + widths)
    return None if np.count_nonzero(vectors.lengths != counts * dtype.itemsize) else vectors


def _decimal(value: bytes) -> Decimal:
    try:
        return Decimal(value.decode())
    except InvalidOperation:
        raise ValueError(f"{value[:40]!r} is no decimal") from None


def _pixels(value: bytes) -> bytes:
    """Raw pixels as an uncompressed TIFF, which has every mode and is read as other images are."""
    from PIL import Image

    width, height, size = _unpack("<3I", value)
    settings.PIXELS.check(width * height, f"its {width} x {height} image")
    image = Image.frombytes(value[12 : 12 + size].decode(), (width, height), value[12 + size :])
    image = image.convert("RGB") if image.mode in ("HSV", "YCbCr") else image
    image.save(out := io.BytesIO(), "TIFF")
    return out.getvalue()


def _items(at: int, decode: Callable[[bytes], Any], value: bytes) -> list[Any]:
    """From `at` there is a count, each item's size, and the items."""
    (count,) = _unpack("<I", value, at)
    sizes = _unpack(f"<{count}I", value, at + 4)
    edges = list(accumulate(sizes, initial=at + 4 + 4 * count))
    if edges[-1] != len(value):
        raise ValueError("the sizes in its list do not add up")
    return [decode(value[start:end]) for start, end in pairwise(edges)]


def _unchanged(values: Ranges) -> Ranges:
    return values


_PLAIN = {
    "bytes": Encoding(bytes, _unchanged),
    "str": Encoding(bytes.decode, partial(_as, Form("text"))),
    "json": Encoding(json_decode.loads),
    "str_int": Encoding(int),
    "str_float": Encoding(float),
    "str_decimal": Encoding(_decimal),
    "pil": Encoding(_pixels, kind="image"),
    "list[pil]": Encoding(partial(_items, 4, _pixels), kind="image"),
    **dict.fromkeys(("jpeg", "png"), Encoding(bytes, _unchanged, "image")),
    **dict.fromkeys(("list[jpeg]", "list[png]"), Encoding(partial(_items, 4, bytes), kind="image")),
    **dict.fromkeys(("jpeg_array", "jpegarray"), Encoding(partial(_items, 0, bytes), kind="image")),
}
