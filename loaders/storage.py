"""The seam that every byte of a shard comes through, and the stamps that detect change."""

import os
from dataclasses import dataclass
from typing import BinaryIO

import pyarrow as pa
import xxhash

WHOLE_HASH_BYTES = 8 << 20
_SAMPLES = 64
_SAMPLE_BYTES = 16 << 10


@dataclass(frozen=True)
class Stamp:
    """What a file was when it was indexed. `hash` is empty if it was never opened."""

    size: int
    mtime_ns: int
    hash: str = ""

    def looks_like(self, other: "Stamp") -> bool:
        return (self.size, self.mtime_ns) == (other.size, other.mtime_ns)


def stat(path: str) -> Stamp:
    """Size and time, without opening the file."""
    status = os.stat(path)
    return Stamp(status.st_size, status.st_mtime_ns)


def stamp(path: str) -> Stamp:
    """Size, time and a hash: of all of a small file, and of evenly spread blocks of a large one."""
    now = stat(path)
    digest = xxhash.xxh3_128(str(now.size).encode())
    with open_file(path) as file:
        if now.size <= WHOLE_HASH_BYTES:
            while block := file.read(1 << 20):
                digest.update(block)
        else:
            for sample in range(_SAMPLES):
                file.seek((now.size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
    return Stamp(now.size, now.mtime_ns, digest.hexdigest())


def digest(*parts: object) -> str:
    """A short name for these plain values."""
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


def open_file(path: str) -> BinaryIO:
    return open(path, "rb")


def map_file(path: str) -> pa.Buffer:
    """The file as read-only memory. Unlike Python's mmap, this keeps no descriptor open."""
    with pa.memory_map(path) as file:
        return file.read_buffer()


def read_range(path: str, offset: int, length: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, length, offset)
    finally:
        os.close(descriptor)
