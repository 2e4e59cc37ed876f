"""The machine's one count of the cache's bytes, and the eviction that keeps it under the limit.

Room is taken before it is written, by lengthening the file under the ledger's lock. So a listing
of the folder always gives the true count, and whatever a killed writer leaves is counted too.
"""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from loaders.storage import entry
from loaders.storage.atomic import is_scratch, locked, remove
from loaders.storage.scratch import CacheFolder

BLOCK = 4096
_COUNT_BYTES = 8


class NoRoomError(Exception):
    """What is mapped, by this process or others, leaves too little of the limit."""

    def __init__(self, wanted: int) -> None:
        super().__init__(wanted)
        self.wanted = wanted


def on_disk(size: int) -> int:
    return size + -size % BLOCK


class Ledger:
    def __init__(self, home: CacheFolder) -> None:
        self._home = home
        self._used = 0
        self._victims: deque[tuple[Path, os.stat_result]] | None = None
        """Oldest first, from the last listing. The next comes only when these have run out."""

    def listing(self) -> list[tuple[Path, os.stat_result]]:
        found = []
        for path in (self._home.path / "entries").glob("*"):
            with suppress(FileNotFoundError):
                found.append((path, path.stat()))
        return found

    def resize(self, scratch: Path, size: int, limit: int, must: bool = False) -> None:
        """Give a writer's file this size. With `must`, even past the limit."""
        with self._books():
            more = on_disk(size) - on_disk(scratch.stat().st_size)
            if more > 0 and not self._evict_to(limit - more) and not must:
                raise NoRoomError(size)
            os.truncate(scratch, size)
            self._used += more

    def rename(self, scratch: Path, target: Path) -> None:
        """A listing under way could miss both names."""
        with self._books():
            scratch.replace(target)

    def discard(self, path: Path) -> None:
        """Remove an entry unless it is pinned."""
        with self._books(), suppress(OSError):
            self._evict(path, path.stat())

    @contextmanager
    def _books(self) -> Iterator[None]:
        folder = self._home.place("entries").parent
        with locked(folder / "ledger.lock"):
            descriptor = os.open(folder / "ledger", os.O_RDWR | os.O_CREAT, 0o666)
            try:
                written = os.pread(descriptor, _COUNT_BYTES, 0)
                self._used = int.from_bytes(written)
                if self._victims is None or len(written) < _COUNT_BYTES:
                    self._list()
                try:
                    yield
                finally:
                    os.pwrite(descriptor, max(self._used, 0).to_bytes(_COUNT_BYTES), 0)
            finally:
                os.close(descriptor)

    def _list(self) -> None:
        """Count anew, and remove what killed writers left."""
        kept = [(p, status) for p, status in self.listing() if not (is_scratch(p) and remove(p))]
        self._used = sum(on_disk(status.st_size) for _, status in kept)
        finished = (found for found in kept if not is_scratch(found[0]))
        self._victims = deque(sorted(finished, key=lambda found: found[1].st_atime_ns))

    def _evict_to(self, most: int) -> bool:
        for is_fresh in (False, True):
            if is_fresh and self._used > most:
                self._list()
            while self._used > most >= 0 and self._victims:
                path, then = self._victims.popleft()
                with suppress(OSError):
                    if (now := path.stat()).st_atime_ns == then.st_atime_ns or is_fresh:
                        self._evict(path, now)
        return self._used <= most

    def _evict(self, path: Path, status: os.stat_result) -> None:
        if not entry.is_pinned(path, otherwise=path.unlink):
            self._used -= on_disk(status.st_size)
