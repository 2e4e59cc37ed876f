"""Checksums of a manifest's blocks. They lie before the Arrow footer, where no reader looks.

    Arrow messages | a checksum for each block of those | seal | Arrow footer

The seal covers the checksums and the footer. A checksum's lowest bit marks a block that holds more
than column values. Arrow parses those, so they are checked first; the rest can wait until read.
"""

import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from loaders import storage
from loaders.arrays.address import offset_in
from loaders.arrays.columns import Array, Ints
from loaders.errors import ShardcatError

_BLOCK_BITS = 14
_BLOCK = 1 << _BLOCK_BITS
_SEAL = struct.Struct("<QQ8s")  # Bytes before the checksums, a hash, and the magic.
_MAGIC = b"SHARDSUM"
_ARROW_END = struct.Struct("<I6s")  # The footer's length, and Arrow's magic.
_SUM = np.dtype("<u8")
_PARSED = np.uint64(1)


class DamagedManifestError(ShardcatError):
    """A manifest is not as it was written."""

    @classmethod
    def of(cls, path: str, why: str) -> "DamagedManifestError":
        return cls(f"{path} is damaged: {why}. Copy it again, or rerun the command that made it.")


def add_checksums(path: Path) -> None:
    """Insert them in the finished, unpublished file."""
    content = storage.map_file(str(path))
    covered = _footer_start(content)
    sums = _sums(content[:covered], np.arange(-(-covered // _BLOCK))) | _PARSED
    reader = pa.ipc.open_file(content)
    for index in range(reader.num_record_batches - 1):
        buffers = [b for column in reader.get_batch(index) for b in column.buffers() if b]
        start = min(offset_in(content, buffer) for buffer in buffers)
        end = max(offset_in(content, buffer) + buffer.size for buffer in buffers)
        sums[-(-start // _BLOCK) : end // _BLOCK] &= ~_PARSED
    table, footer = sums.astype(_SUM).tobytes(), content[covered:].to_pybytes()
    seal = _SEAL.pack(covered, xxhash.xxh3_64_intdigest(table + footer), _MAGIC)
    with path.open("r+b") as file:
        file.seek(covered)
        file.write(table + seal + footer)


def has_checksums(content: pa.Buffer) -> bool:
    end = _footer_start(content)
    return end >= _SEAL.size and content[end - len(_MAGIC) : end].to_pybytes() == _MAGIC


class Checksums:
    """The guard of a mapped manifest. Once it is made, Arrow can safely open the file."""

    def __init__(self, path: str, content: pa.Buffer) -> None:
        self._path, self.content = path, content
        footer = _footer_start(content)
        seal = footer - _SEAL.size
        covered, digest, _ = _SEAL.unpack_from(content, seal)
        fits = seal - covered == _SUM.itemsize * -(-covered // _BLOCK)
        table = content[covered:seal].to_pybytes() if fits else b""
        if not fits or digest != xxhash.xxh3_64_intdigest(table + content[footer:].to_pybytes()):
            raise DamagedManifestError.of(path, "its last bytes do not match their checksum")
        self._covered, self._expected = content[:covered], np.frombuffer(table, _SUM)
        self._unchecked = np.ones(len(self._expected), bool)
        self._check_blocks(np.flatnonzero(self._expected & _PARSED))

    def check(self, starts: Ints, ends: Ints) -> None:
        """Check the blocks of these byte ranges, unless they have been."""
        firsts, lasts = starts >> _BLOCK_BITS, ends - 1 >> _BLOCK_BITS
        blocks = np.concatenate([firsts, lasts])
        if np.count_nonzero(is_long := lasts - firsts > 1):
            spans = zip(firsts[is_long].tolist(), lasts[is_long].tolist(), strict=True)
            blocks = np.concatenate([blocks, *(np.arange(*span) for span in spans)])
        self._check_new(blocks)

    def check_items(self, indexes: Ints, shift: int) -> None:
        self._check_new(indexes >> _BLOCK_BITS - shift)

    def _check_new(self, blocks: Ints) -> None:
        # An empty range may lie anywhere, hence the clipping.
        if np.count_nonzero(is_new := self._unchecked.take(blocks, mode="clip")):
            new = blocks[is_new]
            new = new[np.diff(new, prepend=new[0] - 1) != 0]  # A scan gives long runs.
            self._check_blocks(np.unique(new.clip(0, len(self._unchecked) - 1)))

    def check_rest(self) -> None:
        self._check_blocks(np.flatnonzero(self._unchecked))

    def check_again(self) -> None:
        """The blocks that have been checked. The rest will be when they are read."""
        self._check_blocks(np.flatnonzero(~self._unchecked))

    def _check_blocks(self, blocks: Ints) -> None:
        wrong = blocks[_sums(self._covered, blocks) ^ self._expected[blocks] > _PARSED]
        if len(wrong):
            raise DamagedManifestError.of(
                self._path, f"the block at byte {wrong[0] * _BLOCK:,} does not match its checksum"
            )
        self._unchecked[blocks] = False
        self.is_needed = bool(self._unchecked.any())


def _footer_start(content: pa.Buffer) -> int:
    """Negative if the file does not end as Arrow files do."""
    end = int(content.size) - _ARROW_END.size
    length, magic = _ARROW_END.unpack_from(content, end) if end >= 0 else (0, b"")
    return end - int(length) if magic == b"ARROW1" else -1


def _sums(content: pa.Buffer, blocks: Ints) -> Array:
    view = memoryview(content)
    starts = (blocks * _BLOCK).tolist()
    sums = (xxhash.xxh3_64_intdigest(view[start : start + _BLOCK]) for start in starts)
    return np.fromiter(sums, np.uint64, len(starts))
