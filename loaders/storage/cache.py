"""The per-machine cache: files of Arrow batches by key, under one limit for all processes."""

import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from loaders.errors import ShardcatError
from loaders.storage import entry
from loaders.storage.atomic import is_scratch, remove, scratch_for
from loaders.storage.ledger import Ledger, on_disk
from loaders.storage.scratch import CacheFolder
from loaders.units import size_setting

Make = Callable[[], Iterable[pa.RecordBatch]]


class Cache:
    """An entry keeps its room for as long as any process has it mapped."""

    def __init__(self) -> None:
        self._home = CacheFolder()
        self._ledger = Ledger(self._home)
        self.folder = self._home.path
        self._entries = self.folder / "entries"
        self._limit = size_setting("SHARDCAT_CACHE_LIMIT")

    @property
    def limit(self) -> int:
        """Bytes that the cache may hold: by default half of what its disk could give it."""
        if self._limit is None:
            free = shutil.disk_usage(self._home.place("entries")).free
            self._limit = (free + self.usage()[1]) // 2
        return self._limit

    def has(self, key: str) -> bool:
        return self._path(key).exists()

    def find(self, key: str) -> pa.Buffer | None:
        """The mapped entry, if it is there and whole."""
        return entry.find(self._path(key))

    def pin(self, key: str) -> pa.Buffer | None:
        """Keep an entry from eviction while the result lives. It may prove damaged."""
        try:
            return entry.pin(self._path(key))[0]
        except OSError:
            return None

    def get(
        self, key: str, make: Make, expected: int = 0, must: bool = False
    ) -> tuple[pa.Buffer, bool]:
        """The mapped entry, and whether it was there. One thread of the machine `make`s it.

        Without `must` it may raise NoRoomError, and does so at once if `expected` bytes do not fit.
        """
        self._home.place("entries")
        if (found := self.find(key)) is not None:
            return found, True
        try:
            with scratch_for(self._path(key)) as scratch:
                if (found := self.find(key)) is not None:
                    return found, True
                content = self._write(scratch, make, expected, must)
                self._ledger.rename(scratch, self._path(key))
                return content, False
        except OSError as error:
            raise self._home.unusable(error) from error

    def batches(self, key: str, make: Make) -> tuple[list[pa.RecordBatch], int, bool]:
        """`get` for what cannot be done without: its batches, its size and whether it was there."""
        content, was_there = self.get(key, make, must=True)
        return entry.batches_in(content), content.size, was_there

    def _write(self, scratch: Path, make: Make, expected: int, must: bool) -> pa.Buffer:
        taken = 0

        def grow(size: int) -> None:
            nonlocal taken
            if size > taken:
                taken = on_disk(max(size, expected))
                self._ledger.resize(scratch, taken, self.limit, must)

        def batches() -> Iterable[pa.RecordBatch]:
            yield from make()

        try:
            self._ledger.resize(scratch, entry.write(scratch, batches(), grow), self.limit, True)
            return entry.seal(scratch)
        except BaseException:
            with suppress(OSError):
                self._ledger.resize(scratch, 0, self.limit)
            raise

    def discard(self, key: str) -> None:
        """Remove an entry, unless some process has it mapped."""
        if self.has(key):
            self._ledger.discard(self._path(key))

    def held_by_others(self, is_own: Callable[[str], bool]) -> int:
        """The bytes of the mapped entries whose keys are not `is_own`. It lists the folder."""
        held = 0
        for path, status in self._ledger.listing():
            with suppress(OSError):
                if not (is_scratch(path) or is_own(path.stem)) and entry.is_pinned(path):
                    held += on_disk(status.st_size)
        return held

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
        sizes = [status.st_size for _, status in self._ledger.listing()]
        return len(sizes), sum(sizes)

    def clear(self) -> None:
        """Remove all entries. Processes that have them mapped are not disturbed."""
        for path, _ in self._ledger.listing():
            remove(path)
        remove(self.folder / "ledger")
        shutil.rmtree(self.folder / "checked", ignore_errors=True)

    def _path(self, key: str) -> Path:
        return self._entries / f"{key}.batches"
