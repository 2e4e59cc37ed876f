"""One file of the cache: Arrow streams end to end, and then their checksum.

A mapped entry is pinned. Its map holds a shared lock, which the system drops with the last
reference to the map, however the process ends.
"""

import fcntl
import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import xxhash

from loaders.storage.atomic import flock

SUM_BYTES = 8
_ALWAYS_CHECKED = 1 << 20
_SECOND = 10**9


@dataclass(frozen=True)
class Entry:
    """It stays pinned while it, or any of its batches, is referred to."""

    path: str
    content: pa.Buffer
    status: os.stat_result
    was_there: bool = True

    def batches(self) -> list[pa.RecordBatch]:
        source, batches = pa.BufferReader(self.content), []
        while source.tell() < self.content.size - SUM_BYTES:
            batches += pa.ipc.open_stream(source)
        return batches

    def has_changed(self, if_removed: bool = False) -> bool:
        """Whether the file was written to or replaced. A removed one's map stays as it was."""
        try:
            now, then = os.stat(self.path), self.status
        except OSError:
            return if_removed
        is_same = (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns)
        return not (is_same and os.path.samestat(now, then))


class Writer:
    """Writes all of an entry but its checksum. `grow` hears of each size first."""

    def __init__(self, path: Path, grow: Callable[[int], None]) -> None:
        self._sink, self._grow = pa.OSFile(str(path), "wb"), grow
        self._stream: pa.ipc.RecordBatchStreamWriter | None = None
        self._schema = b""

    def add(self, batch: pa.RecordBatch) -> None:
        if (schema := batch.schema.serialize().to_pybytes()) != self._schema:
            self._end_stream()
        self._grow(self._sink.tell() + _size_of(batch) + SUM_BYTES)
        self._stream = self._stream or pa.ipc.new_stream(self._sink, batch.schema)
        self._schema = schema
        self._stream.write_batch(batch)

    def finish(self) -> int:
        """Returns the entry's size."""
        with self._sink:
            self._end_stream()
            return int(self._sink.tell()) + SUM_BYTES

    def close(self) -> None:
        self._sink.close()

    def _end_stream(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None


def _size_of(batch: pa.RecordBatch) -> int:
    """As a stream would hold it, with its dictionaries."""
    counter = pa.MockOutputStream()
    with pa.ipc.new_stream(counter, batch.schema) as writer:
        writer.write_batch(batch)
    return int(counter.size())


def seal(path: Path) -> Entry:
    """Add the checksum to a file that has its final size, and make it read-only."""
    content, status = _pin(path)
    checksum = xxhash.xxh3_64_digest(content[:-SUM_BYTES])
    with path.open("r+b") as file:
        file.seek(-SUM_BYTES, os.SEEK_END)
        file.write(checksum)
    with suppress(PermissionError):  # Some file systems have no modes.
        path.chmod(status.st_mode & ~0o222)
    # A second early, so that a write shows even where times are in whole seconds.
    _mark(path, checksum, time.time_ns() - _SECOND)
    return Entry(str(path), content, path.stat(), was_there=False)


def find(path: Path) -> Entry | None:
    """The entry, unless it is missing or damaged.

    Entries are not synced, so a power cut can leave any page wrong. Reading a large one through
    is too slow for every open, so it is trusted while it has the mark of this boot.
    """
    try:
        content, status = _pin(path)
        if not status.st_nlink or content.size < SUM_BYTES:
            return None
        checksum = content[-SUM_BYTES:].to_pybytes()
        is_marked = status.st_mtime_ns % _SECOND == _token(checksum)
        is_trusted = is_marked and content.size > _ALWAYS_CHECKED
        if not is_trusted and xxhash.xxh3_64_digest(content[:-SUM_BYTES]) != checksum:
            return None
        _mark(path, checksum, status.st_mtime_ns)
        return Entry(str(path), content, status if is_marked else path.stat())
    except (OSError, pa.ArrowException):
        return None


def pin(path: Path) -> pa.Buffer | None:
    """Keep an entry from eviction while the result lives, without looking at what it holds."""
    try:
        return _pin(path)[0]
    except OSError:
        return None


def _pin(path: Path) -> tuple[pa.Buffer, os.stat_result]:
    with pa.memory_map(str(path)) as file:
        flock(file.fileno(), fcntl.LOCK_SH)
        return file.read_buffer(), os.fstat(file.fileno())


def is_pinned(path: Path, otherwise: Callable[[], None] = lambda: None) -> bool:
    """Whether any process may have it mapped. If none has, none can until `otherwise` is done."""
    try:
        with _locked_alone(path) as file:
            try:
                otherwise()
            finally:
                flock(file.fileno(), fcntl.LOCK_UN)  # A process forked meanwhile would keep it.
    except (BlockingIOError, PermissionError):
        return True
    return False


def _locked_alone(path: Path) -> BinaryIO:
    """The file, with an exclusive lock if its file system has locks, or BlockingIOError."""
    alone, shared = fcntl.LOCK_EX | fcntl.LOCK_NB, fcntl.LOCK_SH | fcntl.LOCK_NB
    file: BinaryIO = path.open("rb")
    try:
        if not flock(file.fileno(), alone) and flock(file.fileno(), shared):
            # NFS gives an exclusive lock only to a writer, which only the owner can become.
            flock(file.fileno(), fcntl.LOCK_UN)
            file.close()
            mode = path.stat().st_mode
            path.chmod(mode | stat.S_IWUSR)
            try:
                file = path.open("r+b")
            finally:
                path.chmod(mode & ~stat.S_IWUSR)
            flock(file.fileno(), alone)
    except BaseException:
        file.close()
        raise
    return file


def _mark(path: Path, checksum: bytes, modified: int) -> None:
    """The access time orders eviction. The modification time's fraction says "found whole"."""
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(), modified - modified % _SECOND + _token(checksum)))


def _token(checksum: bytes) -> int:
    return xxhash.xxh3_64_intdigest(_boot() + checksum) % _SECOND


@cache
def _boot() -> bytes:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        return b"%d" % ((time.time() - time.monotonic()) // 60)
