"""What a row holds in place of a file's content, until that is wanted.

Every way in which a row points at a file ends in a `Named`, and `filled` reads them all. Of a
recording, only a span may be wanted, and `opened` lets that be sought.
"""

import errno
import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, TypeVar

from loaders import settings, storage
from loaders.errors import RowError, ShardcatError, reason
from loaders.formats import compression
from loaders.formats.base import File
from loaders.formats.loose import listing
from loaders.media.sniff import Medium, medium_of
from loaders.media.span import Recording
from loaders.storage import LIVE, Lookup, Snapshot, paths
from loaders.storage.cache import Cache
from loaders.storage.zips.archive import OnDisk
from loaders.threads import REQUESTS_AT_ONCE, ordered_map

T = TypeVar("T")
U = TypeVar("U")

_REQUESTS_AHEAD = 4096  # So that one slow answer does not idle the other threads.
_AHEAD_BYTES = 64 << 10
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP)


class Content:
    """Bytes or text that are made when they are wanted."""

    @property
    def medium(self) -> Medium | None:
        raise NotImplementedError

    def size(self, lookup: Lookup) -> int:
        """In bytes, roughly."""
        raise NotImplementedError

    def value(self) -> bytes | str:
        """What is bad raises RowError."""
        raise NotImplementedError


@dataclass(frozen=True)
class Named(Content):
    """One file, with the hash that it must have."""

    folder: str
    name: str
    digest: str
    """Its hash, or the end of it."""
    is_whole: bool
    """Whether that is of all of a large file, and not just of its ends."""
    is_text: bool = False
    encoding: str | None = None

    @classmethod
    def among(cls, file: File, name: str, digest: str, is_text: bool = False) -> "Named":
        """One of those of a shard that is a folder."""
        is_whole = not digest.startswith(listing.BY_ENDS)
        return cls(file.path, name, digest, is_whole, is_text, file.options.encoding)

    @property
    def path(self) -> str:
        return paths.resolve(self.folder, self.name)

    @property
    def medium(self) -> Medium | None:
        return medium_of(self.name)

    def size(self, lookup: Lookup) -> int:
        return storage.stat(self.path, lookup).size

    def value(self) -> bytes | str:
        return self.text() if self.is_text else self.read()

    def read(self, lookup: Lookup = LIVE) -> bytes:
        with _reading(path := self.path):
            content = storage.read_all(path, lookup)
        self._check(listing.hash_content(content, self.is_whole))
        return content

    @contextmanager
    def opened(self) -> Iterator[Recording]:
        """It is checked as `read` checks it, but only once for each version of the file."""
        path, lookup = self.path, Snapshot()
        is_on_disk = not (paths.is_url(path) or storage.in_zip(path, lookup))

        def part(start: int, end: int) -> bytes:
            if (count := min(end, size) - start) <= 0:
                return b""
            with storage.reading(path, "a file"):
                if descriptor is not None:
                    return os.pread(descriptor, count, start)
                file.seek(start)
                return bytes(file.read(count))

        with ExitStack() as stack:
            with _reading(path):
                if is_on_disk:
                    file: Any = stack.enter_context(open(path, "rb", buffering=0))
                    now = OnDisk.of(os.fstat(file.fileno()))
                    size, version = now.size, _checked_on_disk(self, now)
                else:
                    stamp = storage.stat(path, lookup)
                    size, version = stamp.size, storage.digest(path, stamp, self.digest)
                    Cache().once(version, lambda: self.check_ends(lookup))
                    file = stack.enter_context(storage.open_ranges(path, lookup))
            descriptor, ahead = (file.fileno(), 0) if is_on_disk else (None, _AHEAD_BYTES)
            yield Recording(size, part, version, descriptor, ahead)

    def check_ends(self, lookup: Lookup) -> Literal[True]:
        """Refuse it if it has changed. Of a large file, that reads only what its hash is of."""
        hashes = listing.hashes(self.folder, [self.name], lambda _: self.is_whole, lookup)
        self._check(hashes[self.name])
        return True

    def _check(self, digest: str) -> None:
        if not digest.endswith(self.digest):
            raise RowError(f"{self.path} has changed since it was indexed")

    def text(self, lookup: Lookup = LIVE) -> str:
        """As Python reads a text file, so every line ends in LF."""
        content = self.read(lookup)
        if compression.is_named(self.name):
            with compression.open_stream(self.path, lookup) as stream:
                content = stream.read(settings.LINE.value + 1)
        if len(content) > settings.LINE.value:
            raise RowError(
                f"{self.path} is too long for one row: see --format lines and SHARDCAT_MAX_LINE"
            )
        try:
            text = io.TextIOWrapper(io.BytesIO(content), self.encoding or "utf-8-sig").read()
            if "\0" in text:
                raise ValueError("it has zero bytes, as UTF-16 does")
        except ValueError as error:
            why = f"{reason(error)}; it may need --encoding"
            raise RowError(f"{self.path} cannot be read as text ({why})") from error
        return text

    def copy(self, target: Path) -> None:
        try:
            target.write_bytes(self.read())
        except RowError as error:
            raise ShardcatError(f"{error}. Restore it, or run `catalog build` again.") from None


@lru_cache(maxsize=4096)
def _checked_on_disk(named: Named, now: OnDisk) -> str:
    """A name for this version of the file."""
    named.check_ends(LIVE)
    return storage.digest(named.path, now.size, now.mtime_ns, named.digest)


@contextmanager
def _reading(path: str) -> Iterator[None]:
    with storage.reading(path, "a file"):
        try:
            yield
        except OSError as error:
            if is_absent(error):
                raise RowError(f"{path} is missing") from None
            raise


def is_absent(error: OSError) -> bool:
    return isinstance(error, FileNotFoundError) or error.errno in _ABSENT


def each(folder: str, use: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """`map`, on threads if the folder is in a store, where each file is a wait for a server."""
    threads = REQUESTS_AT_ONCE if paths.is_url(folder) and len(items) > 1 else 0
    return list(ordered_map(use, items, threads, _REQUESTS_AHEAD))


def changed(value: Any, change: Callable[[Content], Any]) -> Any:
    """The value with each content changed, in lists and structs too."""
    if type(value) is list and not (value and type(value[0]) is float):  # Boxes hold none.
        return [changed(item, change) for item in value]
    if type(value) is dict:
        return {key: changed(item, change) for key, item in value.items()}
    return change(value) if isinstance(value, Content) else value


def contents_in(value: Any) -> list[Content]:
    found: list[Content] = []
    changed(value, found.append)
    return found


def filled(values: list[Any], folder: str) -> list[Any]:
    """A column with its contents read, each once. They lie in or near `folder`."""
    if not (wanted := list(dict.fromkeys(contents_in(values)))):
        return values
    found = dict(zip(wanted, each(folder, lambda one: one.value(), wanted), strict=True))
    return [changed(value, found.__getitem__) for value in values]
