"""The per-machine cache: Arrow copies of what has no random access, least recently used out."""

import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from loaders.errors import ShardcatError
from loaders.storage.atomic import is_scratch, locked, publish, remove
from loaders.storage.files import map_file
from loaders.storage.scratch import REMEDY, CacheFolder
from loaders.units import size_setting


class Cache:
    """A folder that all processes of one machine share."""

    def __init__(self) -> None:
        self._home = CacheFolder()
        self.folder = self._home.path
        self._limit = size_setting("SHARDCAT_CACHE_LIMIT")
        self._allowance = self._stride = 0

    @property
    def limit(self) -> int:
        """Bytes that the cache may hold: by default half of what its disk could give it."""
        if self._limit is None:
            self._limit = (
                shutil.disk_usage(self._home.place("entries")).free + self.usage()[1]
            ) // 2
        return self._limit

    def batches(
        self, key: str, make: Callable[[], Iterable[pa.RecordBatch]]
    ) -> tuple[list[pa.RecordBatch], int, bool]:
        """The mapped entry, its size, and whether it was there. One process per machine `make`s."""
        path = self._home.place("entries") / f"{key}.arrows"
        if found := _open(path):
            return *found, True
        try:
            with locked(self._home.place("locks") / key[:3]):
                if found := _open(path):
                    return *found, True
                with publish(path, durable=False, remedy=REMEDY) as scratch:
                    _write(scratch, make())
                    # Mapped before it is visible, so that no eviction can come in between.
                    mapped = map_file(str(scratch))
        except OSError as error:
            raise self._home.unusable(error) from error
        self._account(mapped.size)
        return list(pa.ipc.open_stream(mapped)), mapped.size, False

    def has(self, key: str) -> bool:
        return (self.folder / "entries" / f"{key}.arrows").exists()

    def once(self, key: str, check: Callable[[], bool]) -> bool:
        """Whether `check` passes, remembering a pass for the machine where that is possible."""
        try:
            marker = self._home.place("checked") / key
        except ShardcatError:
            return check()
        if marker.exists():
            return True
        if not check():
            return False
        with suppress(OSError):
            marker.touch()
        return True

    def usage(self) -> tuple[int, int]:
        """How many entries there are, and their bytes."""
        sizes = [status.st_size for _, status in self._entries()]
        return len(sizes), sum(sizes)

    def clear(self) -> None:
        """Remove all entries. Processes that have them mapped are not disturbed."""
        for path, _ in self._entries():
            remove(path)
        shutil.rmtree(self.folder / "checked", ignore_errors=True)

    def _entries(self) -> list[tuple[Path, os.stat_result]]:
        entries = []
        for path in (self.folder / "entries").glob("*"):
            with suppress(FileNotFoundError):
                entries.append((path, path.stat()))
        return entries

    def _account(self, added: int) -> None:
        # Listing the folder for each entry would be quadratic. So a process lists again only when
        # it has used its part of the room that was left, assuming up to 64 writers.
        self._allowance -= added
        if self._allowance > 0:
            return
        self._allowance = self._stride  # For other threads, while this one lists.
        entries = sorted(self._entries(), key=lambda entry: entry[1].st_mtime_ns)
        used = sum(status.st_size for _, status in entries)
        # A full cache of small entries makes some room, or it would list again for the next one.
        room = self.limit // 16 if len(entries) > 256 else 0
        self._stride = max(room // 64, min(room // 2, 1 << 20))
        for path, status in entries:
            if (used > self.limit - room or is_scratch(path)) and remove(path):
                used -= status.st_size
        self._allowance = max((self.limit - used) // 64, self._stride)


def _open(path: Path) -> tuple[list[pa.RecordBatch], int] | None:
    try:
        mapped = map_file(str(path))
        # Entries are not synced, so a power cut can leave one without its end-of-stream mark.
        if mapped[-8:].to_pybytes() != b"\xff\xff\xff\xff\0\0\0\0":
            return None
        batches = list(pa.ipc.open_stream(mapped))
    except (OSError, pa.ArrowException):
        return None
    with suppress(OSError):
        os.utime(path)
    return batches, mapped.size


def _write(path: Path, batches: Iterable[pa.RecordBatch]) -> None:
    stream = iter(batches)
    first = next(stream, pa.record_batch({}))
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_stream(sink, first.schema) as writer:
        writer.write_batch(first)
        for batch in stream:
            writer.write_batch(batch)
