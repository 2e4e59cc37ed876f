"""A local copy of an object that has only the parts that were asked for.

The processes of a machine share it, and the last one to let go removes it. Nothing records which
parts are there: the caller has checksums, which tell a hole from its content.
"""

import errno
import fcntl
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from loaders.errors import ShardcatError, UnreadableError, reason
from loaders.storage.atomic import flock, locked
from loaders.storage.entry import is_pinned
from loaders.storage.files import map_file
from loaders.storage.objects import get_many
from loaders.storage.scratch import CacheFolder, scratch_folder
from loaders.storage.stores import Version
from loaders.threads import REQUESTS_AT_ONCE

PART_BYTES = 8 << 20
_BYTES_AT_ONCE = 64 << 20


class SparseCopy:
    def __init__(self, url: str, version: Version, key: str) -> None:
        """`key` must be a digest of the object's content."""
        self._url, self._version = url, version
        folder = scratch_folder()
        self._path = folder / f"{key}.{os.getuid()}.sparse"
        try:
            self._descriptor = _open_shared(self._path)
            weakref.finalize(self, _let_go, self._descriptor, self._path)
            os.ftruncate(self._descriptor, version.size)
            self.content = map_file(f"/dev/fd/{self._descriptor}")
        except OSError as error:
            raise CacheFolder().unusable(error) from error
        for path in folder.glob("*.sparse"):  # What killed processes left.
            _remove_if_unused(path)

    @contextmanager
    def fetching(self) -> Iterator[None]:
        """Keeps out the machine's other threads and processes, which often want the same parts."""
        try:
            with locked(scratch_folder() / f"{self._path.name}.lock"):
                yield
        except OSError as error:
            raise CacheFolder().unusable(error) from error

    def fetch(self, spans: Sequence[tuple[int, int]]) -> Iterator[tuple[int, bytes]]:
        """The start and the bytes of each (start, end), in the version that was opened."""
        wanted, size = [], 0
        for number, (start, end) in enumerate(spans, 1):
            wanted.append((self._url, self._version, start, end))
            if (size := size + end - start) >= _BYTES_AT_ONCE or number == len(spans):
                for asked, got in zip(wanted, get_many(wanted, REQUESTS_AT_ONCE), strict=True):
                    if isinstance(got, OSError):
                        raise self._unreadable(got) from got
                    yield asked[2], got
                wanted, size = [], 0

    def put(self, start: int, content: bytes) -> None:
        if os.pwrite(self._descriptor, content, start) != len(content):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _unreadable(self, error: OSError) -> ShardcatError:
        if error.errno in (errno.ESTALE, errno.ENOENT):
            return ShardcatError(
                f"{self._url} was replaced or deleted while in use. Put the old one back, and "
                "resume from a saved state. Give a new one another name."
            )
        return UnreadableError(
            f"Cannot read {self._url}: {reason(error)}. Check the URL and the store."
        )


def _open_shared(path: Path) -> int:
    """Its lock says that the file is in use. Without locks, others' files cannot be told from
    what was left behind, so the copy is private and nameless.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    if os.fstat(descriptor).st_uid == os.getuid() and flock(descriptor, fcntl.LOCK_SH):
        return descriptor
    os.close(descriptor)
    with tempfile.TemporaryFile(dir=path.parent) as file:
        return os.dup(file.fileno())


def _let_go(descriptor: int, path: Path) -> None:
    os.close(descriptor)
    _remove_if_unused(path)


def _remove_if_unused(path: Path) -> None:
    """A process that is just opening it loses only the sharing."""
    with suppress(OSError):
        is_pinned(path, otherwise=path.unlink)
