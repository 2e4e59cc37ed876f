"""The cells of some lines of a TSV, left where they lie. A scan copies only those that it keeps."""

import binascii
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from loaders.arrays.columns import Ints
from loaders.formats.base import MEAN_BINARY_BYTES
from loaders.formats.text.cells import decode
from loaders.formats.text.lines import Lines, places_of
from loaders.media.sniff import are_images

_SNIFFED, _HEAD = 8, 64


@dataclass(frozen=True)
class Cells:
    """One column."""

    block: bytes
    starts: Ints
    ends: Ints

    @classmethod
    def of(cls, cells: tuple[bytes, ...]) -> "Cells":
        ends = np.cumsum(sizes := np.fromiter(map(len, cells), np.int64))
        return cls(b"".join(cells), ends - sizes, ends)

    def __getitem__(self, row: int) -> bytes:
        return self.block[self.starts[row] : self.ends[row]]

    @property
    def is_blank(self) -> bool:
        return not np.count_nonzero(self.ends - self.starts)

    def as_binary(self) -> pa.Array:
        """The cells are the even slots of an array whose odd slots are what lies between them."""
        offsets = np.stack([self.starts, self.ends], axis=1).ravel()
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(self.block)]
        slots = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
        return slots.take(np.arange(0, len(offsets), 2))

    def decoded_sizes(self) -> Ints:
        """In bytes, if they are base64. Only their ends are looked at."""
        sizes = self.ends - self.starts
        if not self.block:
            return sizes
        data = np.frombuffer(self.block, np.uint8)
        first, before, last = (
            data.take(at, mode="clip") for at in (self.starts, self.ends - 2, self.ends - 1)
        )
        letters = sizes - (last == 61) * (1 + (before == 61))  # Less the "=" of padding.
        for row in np.flatnonzero((sizes > 0) & ((first <= 32) | (last <= 32))).tolist():
            letters[row] = len(b"".join(self[row].split()).rstrip(b"="))
        decoded: Ints = np.maximum(letters, 0) * 3 // 4
        return decoded

    def are_images(self, sizes: Ints) -> bool:
        heads = (self[row][: 4 * _HEAD].strip()[:_HEAD] for row in np.flatnonzero(sizes)[:_SNIFFED])
        return bool(are_images(map(_leniently, heads)))

    def are_large(self, sizes: Ints) -> bool:
        return bool(sizes.sum() > MEAN_BINARY_BYTES * np.count_nonzero(sizes))


def _leniently(cell: bytes) -> bytes | None:
    try:
        return decode(b"".join(cell.split()))
    except binascii.Error:
        return b""


def columns_in(lines: Lines, count: int) -> list[Cells] | None:
    """None unless they lie in one block, and each has `count` cells."""
    if not isinstance(block := lines.source, bytes):
        return None
    starts = lines.offsets - lines.origin
    ends = starts + lines.lengths
    tabs = places_of(b"\t", block)
    firsts = tabs.searchsorted(starts)
    if np.count_nonzero(tabs.searchsorted(ends) - firsts != count - 1):
        return None
    edges = [starts - 1, *(tabs[firsts + at] for at in range(count - 1)), ends]
    return [Cells(block, edges[at] + 1, edges[at + 1]) for at in range(count)]
