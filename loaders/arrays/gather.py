"""Take scattered rows from many Arrow record batches.

Null-free numbers, tensors, strings and lists of numbers are fetched by address, a whole column in
a few calls. Everything else takes the plain path, a value at a time.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from loaders.arrays import address
from loaders.arrays.columns import (
    Array,
    Column,
    Found,
    Ints,
    Pending,
    copied,
    groups,
    is_number,
    merge,
    numpy_dtype,
    stored_dtype,
)
from loaders.arrays.to_python import plain_value
from loaders.errors import RowError

_BYTE = np.dtype(np.uint8)
_OFFSETS = {4: np.dtype(np.int32), 8: np.dtype(np.int64)}
_LISTS = {pa.list_(pa.null()).id: 4, pa.large_list(pa.null()).id: 8}
_STRINGS = {pa.string(): 4, pa.large_string(): 8}
_BINARIES = {pa.binary(): 4, pa.large_binary(): 8}


@dataclass(frozen=True)
class _Shape:
    """How a column lies in memory. Record batches of one shape are read together."""

    how: Literal["absent", "plain", "scalar", "number", "fixed", "text", "bytes", "list"]
    dtype: np.dtype[Any] = _BYTE
    dims: tuple[int, ...] = ()
    offset_width: int = 0


@lru_cache(maxsize=4096)
def _copier(shape: _Shape) -> Callable[[Ints, Ints], Column]:
    """The same function for equal shapes, so that their pending columns can be merged."""
    if shape.how == "fixed":
        return address.copier(shape.dtype, shape.dims)
    if shape.how == "list":
        return partial(address.arrays_between, dtype=shape.dtype)
    return partial(address.strings_between, text=shape.how == "text")


class Gather:
    """Record batches laid end to end. It keeps them, and so their maps, alive."""

    def __init__(self, batches: Iterable[pa.RecordBatch] = ()) -> None:
        self.rows = 0
        self._count = 0
        self._starts = np.zeros(16, np.int64)
        self._step = 0
        """The size of every batch but the last, if they agree. Division then finds a row."""
        self._columns: dict[str, _Chunks] = {}
        self.extend(batches)

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def extend(self, batches: Iterable[pa.RecordBatch]) -> None:
        for batch in batches:
            if not batch.num_rows:
                continue
            self._starts = _with_room(self._starts, self._count)
            self._starts[self._count] = self.rows
            if not self._count:
                self._step = batch.num_rows
            elif self.rows != self._count * self._step or batch.num_rows > self._step:
                self._step = 0
            for field, array in zip(batch.schema, batch.columns, strict=True):
                if field.name not in self._columns:
                    self._columns[field.name] = _Chunks()
                self._columns[field.name].add(self._count, field, array)
            self._count += 1
            self.rows += batch.num_rows

    def take(self, rows: Ints, names: Iterable[str]) -> dict[str, Column]:
        """Copies of these rows, which must exist. A batch that lacks a column gives None."""
        return {name: copied(column) for name, column in self.find(rows, names).items()}

    def find(self, rows: Ints, names: Iterable[str]) -> dict[str, Found]:
        """`take`, with the copying of strings, lists and tensors left for later."""
        if self._step:
            chunks = rows // self._step
        else:
            chunks = self._starts[1 : self._count].searchsorted(rows, "right")
        within = rows - self._starts.take(chunks)
        return {
            name: self._columns[name].take(chunks, within, self._count)
            if name in self._columns
            else [None] * len(rows)
            for name in names
        }


class _Chunks:
    """One column's arrays, with the shape and the three numbers of `_describe` for each."""

    def __init__(self) -> None:
        self._arrays: dict[int, pa.Array] = {}
        self._shapes = [_Shape("absent")]
        self._codes: dict[_Shape, int] = {}
        self._table = np.zeros((4, 16), np.int64)

    def add(self, chunk: int, field: pa.Field, array: pa.Array) -> None:
        shape, *addresses = _describe(field, array)
        if shape not in self._codes:
            self._codes[shape] = len(self._shapes)
            self._shapes.append(shape)
        self._table = _with_room(self._table, chunk)
        self._table[:, chunk] = self._codes[shape], *addresses
        self._arrays[chunk] = array

    def take(self, chunks: Ints, rows: Ints, count: int) -> Found:
        if len(self._shapes) == 2 and len(self._arrays) == count:
            return self._take_alike(self._shapes[1], chunks, rows)
        self._table = _with_room(self._table, count)
        parts = [
            (places, self._take_alike(self._shapes[code], chunks[places], rows[places]))
            for code, places in groups(self._table[0].take(chunks))
        ]
        return merge(len(rows), parts)

    def _take_alike(self, shape: _Shape, chunks: Ints, rows: Ints) -> Found:
        if shape.how == "absent":
            return [None] * len(rows)
        if shape.how in ("plain", "scalar"):
            pairs = zip(chunks.tolist(), rows.tolist(), strict=True)
            values = [plain_value(self._arrays[chunk][row]) for chunk, row in pairs]
            if shape.how == "scalar" and None not in values:
                return np.array(values, shape.dtype)
            return values
        data = self._table[1].take(chunks)
        if shape.how == "number":
            numbers: Array = address.items(shape.dtype).take(data + rows)
            return numbers
        extent = self._table[3].take(chunks)
        if shape.how == "fixed":
            starts = data + rows * extent
            return self._pending(shape, starts, starts + extent)
        offsets, at = (
            address.items(_OFFSETS[shape.offset_width]),
            self._table[2].take(chunks) + rows,
        )
        first, last = offsets.take(at), offsets.take(at + 1)
        if np.bitwise_or.reduce(first | last | (last - first) | (extent - last)) < 0:
            raise RowError("its Arrow offsets point outside the file")
        size = np.int64(shape.dtype.itemsize)
        return self._pending(shape, data + first * size, data + last * size)

    def _pending(self, shape: _Shape, starts: Ints, ends: Ints) -> Pending:
        address.read_ahead(starts, ends)
        return Pending(_copier(shape), starts, ends, self)


def _with_room(array: Array, index: int) -> Array:
    if index < array.shape[-1]:
        return array
    grown = np.zeros((*array.shape[:-1], 2 * index), array.dtype)
    grown[..., : array.shape[-1]] = array
    return grown


def _describe(field: pa.Field, array: pa.Array) -> tuple[_Shape, int, int, int]:
    """The shape; where values and offsets start; and the bytes per row, or the count of values.

    Numbers and offsets are counted in items of their own width, and the rest in bytes.
    """
    kind = array.type
    if not array.null_count and (fixed := _describe_fixed(field, array)):
        return fixed
    width = _STRINGS.get(kind) or _BINARIES.get(kind) or _LISTS.get(kind.id)
    if width and not array.null_count and not address.address_of(array.buffers()[1]) % width:
        offsets = address.address_of(array.buffers()[1]) // width + array.offset
        if kind.id not in _LISTS:
            data = array.buffers()[2]
            shape = _Shape("text" if kind in _STRINGS else "bytes", offset_width=width)
            return shape, address.address_of(data), offsets, data.size if data else 0
        if is_number(kind.value_type) and not (items := array.values).null_count:
            shape = _Shape("list", numpy_dtype(items.type), offset_width=width)
            start = address.address_of(items.buffers()[1]) + items.offset * shape.dtype.itemsize
            return shape, start, offsets, len(items)
    scalar = kind.value_type if pa.types.is_dictionary(kind) else kind
    if is_number(scalar) or pa.types.is_boolean(scalar):
        return _Shape("scalar", numpy_dtype(scalar)), 0, 0, 0
    return _Shape("plain"), 0, 0, 0


def _describe_fixed(field: pa.Field, array: pa.Array) -> tuple[_Shape, int, int, int] | None:
    dims: list[int] = []
    declared = None
    if isinstance(array.type, pa.FixedShapeTensorType):
        if (order := array.type.permutation) and order != sorted(order):
            return None
        declared, array = array.type.shape, array.storage
    while pa.types.is_fixed_size_list(array.type) and not array.null_count:
        dims.append(array.type.list_size)
        array = array.values.slice(array.offset * dims[-1], len(array) * dims[-1])
    dtype = stored_dtype(field)
    if array.null_count or (dtype is None and not is_number(array.type)):
        return None
    dtype = numpy_dtype(array.type) if dtype is None else dtype
    start = address.address_of(array.buffers()[1]) + array.offset * dtype.itemsize
    if not dims and not start % dtype.itemsize:
        return _Shape("number", dtype), start // dtype.itemsize, 0, 0
    stride = int(np.prod(dims)) * dtype.itemsize
    return _Shape("fixed", dtype, tuple(declared or dims)), start, 0, stride
