"""Read many places in many memory maps at once, by address.

A shuffled batch touches about as many shards as it has rows, so any call per shard is a call per
row. But all maps lie in one address space. Seen as a single array, it lets numpy and Arrow fetch a
whole batch in one call. Callers must keep the maps alive, and check addresses against them.
"""

import ctypes
import math
import mmap
import resource
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from loaders.arrays.columns import Array, Ints

Allocate: TypeAlias = Callable[[tuple[int, ...]], Array]
"""Gives bytes in this shape, to be filled."""

_BASE = mmap.PAGESIZE  # A buffer may not start at address 0.
_LOOK_SECONDS = 0.02
_COLD_WAITS = 3
_SIZE = 1 << 56
_MEMORY = pa.foreign_buffer(_BASE, _SIZE)
_BYTES = np.frombuffer(_MEMORY, np.uint8)
_VIEW = _BYTES.data
# A pass of independent loads before a copy lets the processor wait for all the misses together.
_touch = _BYTES.take


class _ReadAhead:
    """While reads are waiting on a disk, ask for the pages of all coming rows before touching any.

    The disk then works on all of them at once, and reads no more than them.
    """

    def __init__(self) -> None:
        self._waits, self._is_cold, self._next_look = 0, False, 0.0
        self._advise = ctypes.CDLL(None).madvise
        self._advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    def __call__(self, starts: Ints, ends: Ints) -> None:
        if (now := time.monotonic()) > self._next_look:
            usage = resource.getrusage(resource.RUSAGE_SELF)
            waits = usage.ru_majflt + usage.ru_inblock // 128  # Faults, and 64 KiB reads.
            self._is_cold, self._waits = waits - self._waits > _COLD_WAITS, waits
            self._next_look = now + _LOOK_SECONDS
        if self._is_cold:
            firsts = starts - starts % mmap.PAGESIZE
            pages = (firsts + _BASE).tolist(), (ends - firsts).tolist()
            for start, length in zip(*pages, strict=True):
                self._advise(start, length, mmap.MADV_WILLNEED)


read_ahead = _ReadAhead()


def reused_bytes(shape: tuple[int, ...]) -> Array:
    """Room for a batch, from Arrow's pool. malloc would give new pages, to be faulted in again."""
    return np.ndarray(shape, np.uint8, pa.allocate_buffer(math.prod(shape)))


def address_of(buffer: pa.Buffer | None) -> int:
    """Where a buffer starts, as the functions here count."""
    return max(buffer.address - _BASE, 0) if buffer is not None else 0


@lru_cache
def items(dtype: np.dtype[Any]) -> Array:
    """All memory as aligned items. `take` on it is the fastest way to fetch scattered numbers."""
    return np.frombuffer(_MEMORY, dtype, _SIZE // dtype.itemsize)


@lru_cache(maxsize=4096)
def copier(dtype: np.dtype[Any], shape: tuple[int, ...]) -> Callable[[Ints, Ints], Array]:
    """A function that copies ranges into one array, if each holds `shape` values."""
    size = dtype.itemsize * math.prod(shape)

    def one_by_one(starts: Ints, ends: Ints) -> Array:
        rows = np.empty((len(starts), size), np.uint8)
        for row, start in zip(rows, starts.tolist(), strict=True):
            row[:] = _BYTES[start : start + size]
        return rows.view(dtype).reshape(len(starts), *shape)

    # numpy bounds an array's nominal size, which for wider rows would not span all addresses.
    if not 0 < size < 1 << 14:
        return one_by_one
    count, row_type = min(_SIZE - size, (1 << 62) // size), np.dtype((dtype, shape))
    at_every_byte = np.ndarray((count,), f"V{size}", _MEMORY, strides=(1,))

    def at_once(starts: Ints, ends: Ints) -> Array:
        _touch(starts)
        return at_every_byte[starts].view(row_type)

    return at_once


def arrays_between(starts: Ints, ends: Ints, dtype: np.dtype[Any]) -> Array | list[Array]:
    """A copy of the ranges: one array if they are equally long, else an array for each."""
    sizes = ends - starts
    if len(sizes) and (sizes == sizes[0]).all():
        return copier(dtype, (int(sizes[0]) // dtype.itemsize,))(starts, ends)
    spans = zip(starts.tolist(), ends.tolist(), strict=True)
    return [_BYTES[start:end].copy().view(dtype) for start, end in spans]


def views_between(starts: Ints, ends: Ints) -> list[memoryview]:
    """Each range where it lies. The views must be dropped before the maps are."""
    return [_VIEW[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def strings_between(starts: Ints, ends: Ints, text: bool) -> list[Any]:
    """Each range as `str` or `bytes`, copied once, straight from the map.

    The ranges are the even slots of an Arrow array. The odd slots are the gaps between them, and
    are null so that they are never read. The array serves `to_pylist` and nothing else.
    """
    count = len(starts)
    _touch(starts[ends > starts])
    offsets = np.empty(2 * count + 1, np.int64)
    offsets[0:-1:2], offsets[1::2], offsets[-1] = starts, ends, _SIZE
    buffers = [pa.py_buffer(b"\x55" * (count // 4 + 1)), pa.py_buffer(offsets), _MEMORY]
    kind = pa.large_string() if text else pa.large_binary()
    values: list[Any] = pa.Array.from_buffers(kind, 2 * count, buffers, count).to_pylist()
    return values[::2]
