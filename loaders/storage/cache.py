"""The machine's cache: files of Arrow batches by key, under one limit for all processes.

Room is taken before it is written, by lengthening the file under the lock of the ledger, which is
the count of the cache's bytes. So a listing of the folder always gives the true count, and what a
killed writer leaves is counted too. The least recently used entries that are not pinned make room.
"""

import os
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import count
from pathlib import Path

import pyarrow as pa

from loaders.errors import MachineError, ShardcatError
from loaders.storage import entry
from loaders.storage.atomic import is_scratch, locked, remove, scratch_for
from loaders.storage.entry import Entry
from loaders.storage.scratch import CacheFolder
from loaders.units import size_setting

Make = Callable[[], Iterable[pa.RecordBatch]]

BLOCK = 4096
_COUNT_BYTES = 8
_TRIES_IF_REMOVED = 8


class NoRoomError(Exception):
    """What is pinned, by this process or others, leaves too little of the limit."""

    def __init__(self, wanted: int) -> None:
        super().__init__(wanted)
        self.wanted = wanted


def on_disk(size: int) -> int:
    return size + -size % BLOCK


class Cache:
    """An entry keeps its room for as long as any process has it mapped."""

    def __init__(self) -> None:
        self._home = CacheFolder()
        self.folder = self._home.path
        self._entries = self.folder / "entries"
        self._given_limit = size_setting("SHARDCAT_CACHE_LIMIT")
        self._used = 0
        self._victims: deque[tuple[Path, os.stat_result]] | None = None
        """Oldest first, from the last listing. The next comes only when these have run out."""

    @cached_property
    def limit(self) -> int:
        """Bytes that the cache may hold: by default half of what its disk could give it."""
        if self._given_limit is not None:
            return self._given_limit
        return (shutil.disk_usage(self._home.place("entries")).free + self.usage()[1]) // 2

    def has(self, key: str) -> bool:
        return self._path(key).exists()

    def find(self, key: str) -> Entry | None:
        """The entry, if it is there and whole."""
        return entry.find(self._path(key))

    def pin(self, key: str) -> pa.Buffer | None:
        """Keep an entry from eviction while the result lives. It may prove damaged."""
        return entry.pin(self._path(key))

    def get(self, key: str, make: Make, expected: int | None = None) -> Entry:
        """The entry. If it is not there, one thread of the machine `make`s it.

        With the `expected` bytes, an entry that has no room raises NoRoomError. Without, it is
        one that cannot be done without, and may pass the limit.
        """
        tries = 0
        while True:
            try:
                self._home.place("entries")
                return self.find(key) or self._made(key, make, expected)
            except (OSError, MachineError) as error:
                cause = error if isinstance(error, OSError) else error.__cause__
                # The folder may be removed at any time, and a scratch file with it.
                if not isinstance(cause, FileNotFoundError) or tries == _TRIES_IF_REMOVED:
                    if isinstance(error, OSError):
                        raise self._home.unusable(error) from error
                    raise
            tries += 1

    def _made(self, key: str, make: Make, expected: int | None) -> Entry:
        with self.drafts(key) as new_draft:
            if found := self.find(key):
                return found
            draft = new_draft(expected)
            for batch in make():
                draft.add(batch)
            return replace(draft.finish(), path=draft.publish(key))

    @contextmanager
    def drafts(self, name: str) -> Iterator[Callable[[int | None], "Draft"]]:
        """Yield a maker of drafts, which takes `expected` as `get` does.

        One thread of the machine is in a block of this name. Unpublished drafts end with it.
        """
        self._home.place("entries")
        with scratch_for(self._path(name)) as scratch, ExitStack() as stack:
            numbers = count(int(scratch.suffix[1:], 16))

            def new_draft(expected: int | None) -> Draft:
                path = scratch.with_suffix(f".{next(numbers) % 16**8:08x}")
                draft = stack.enter_context(closing(Draft(self, path, expected)))
                draft.reserve(entry.SUM_BYTES)
                return draft

            yield new_draft

    def discard(self, key: str) -> None:
        """Remove an entry, unless some process has it mapped."""
        with suppress(OSError):
            status = self._path(key).stat()
            with self._ledger():
                self._evict(self._path(key), status)

    def held_by_others(self, is_own: Callable[[str], bool]) -> int:
        """The bytes of the pinned entries whose keys are not `is_own`. It lists the folder."""
        held = 0
        for path, status in self._listing():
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
        sizes = [status.st_size for _, status in self._listing()]
        return len(sizes), sum(sizes)

    def clear(self) -> None:
        """Remove all entries. Processes that have them mapped are not disturbed."""
        for path, _ in self._listing():
            remove(path)
        remove(self.folder / "ledger")
        shutil.rmtree(self.folder / "checked", ignore_errors=True)

    def _path(self, key: str) -> Path:
        return self._entries / f"{key}.batches"

    def _listing(self) -> list[tuple[Path, os.stat_result]]:
        found = []
        with suppress(FileNotFoundError):
            for path in self._entries.glob("*"):
                with suppress(FileNotFoundError):
                    found.append((path, path.stat()))
        return found

    def _resize(self, scratch: Path, size: int, must: bool = True) -> None:
        """Give a writer's file this size. With `must`, even past the limit."""
        limit = self.limit
        with self._ledger():
            more = on_disk(size) - on_disk(scratch.stat().st_size)
            if more > 0 and not self._evict_to(limit - more) and not must:
                raise NoRoomError(size)
            os.truncate(scratch, size)
            self._used += more

    @contextmanager
    def _ledger(self) -> Iterator[None]:
        """Within the block, `_used` is the machine's count, and nobody else changes it."""
        with locked(self.folder / "ledger.lock"):
            descriptor = os.open(self.folder / "ledger", os.O_RDWR | os.O_CREAT, 0o666)
            try:
                written = os.pread(descriptor, _COUNT_BYTES, 0)
                self._used = int.from_bytes(written)
                if self._victims is None or len(written) < _COUNT_BYTES:
                    self._recount()
                try:
                    yield
                finally:
                    os.pwrite(descriptor, max(self._used, 0).to_bytes(_COUNT_BYTES), 0)
            finally:
                os.close(descriptor)

    def _recount(self) -> None:
        """It also removes what killed writers left."""
        kept = [(p, status) for p, status in self._listing() if not (is_scratch(p) and remove(p))]
        self._used = sum(on_disk(status.st_size) for _, status in kept)
        finished = (found for found in kept if not is_scratch(found[0]))
        self._victims = deque(sorted(finished, key=lambda found: found[1].st_atime_ns))

    def _evict_to(self, most: int) -> bool:
        for is_fresh in (False, True):
            if is_fresh and self._used > most:
                self._recount()
            while self._used > most >= 0 and self._victims:
                path, then = self._victims.popleft()
                with suppress(OSError):
                    if (now := path.stat()).st_atime_ns == then.st_atime_ns or is_fresh:
                        self._evict(path, now)
        return self._used <= most

    def _evict(self, path: Path, status: os.stat_result) -> None:
        if not entry.is_pinned(path, otherwise=path.unlink):
            self._used -= on_disk(status.st_size)


class Draft:
    """An entry that is being written. It takes room, and no reader finds it until it has a key."""

    def __init__(self, cache: Cache, path: Path, expected: int | None) -> None:
        self._cache, self._path, self._expected, self._taken = cache, path, expected, 0
        self._writer = entry.Writer(path, self.reserve)
        self.add = self._writer.add

    def reserve(self, size: int) -> None:
        if size > self._taken:
            self._taken = on_disk(max(size, self._expected or 0))
            self._cache._resize(self._path, self._taken, must=self._expected is None)

    def finish(self) -> Entry:
        self._cache._resize(self._path, self._writer.finish())
        return entry.seal(self._path)

    def publish(self, key: str) -> str:
        """After `finish`. Returns the entry's path."""
        with self._cache._ledger():  # A listing under way could miss both names.
            return str(self._path.replace(self._cache._path(key)))

    def close(self) -> None:
        with suppress(OSError):
            self._writer.close()
        if self._path.exists():
            with suppress(OSError):
                self._path.chmod(0o600)  # A finished one is read-only.
                self._cache._resize(self._path, 0)
            self._path.unlink(missing_ok=True)
