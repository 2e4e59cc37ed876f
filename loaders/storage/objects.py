"""Objects as files: looked up, listed, read by range, or fetched whole."""

import errno
import io
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, BinaryIO

from loaders.storage.paths import split_url
from loaders.storage.stores import Store, Version, call, call_many

_PART_BYTES = 8 << 20
_PARTS_AT_ONCE = 8
_SMALL_BYTES = 64 << 10

_listings: ContextVar[dict[str, Any] | None] = ContextVar("listings", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """Within the block, an object or folder is asked about once, and a listing answers for all."""
    token = _listings.set({} if (outer := _listings.get()) is None else outer)
    try:
        yield
    finally:
        _listings.reset(token)


def head(url: str) -> Version:
    known = _listings.get()
    known = {} if known is None else known
    if url not in known:
        try:
            known[url] = (
                call(url, lambda store, key: store.head(key)) if split_url(url)[1] else None
            )
        except FileNotFoundError:
            known[url] = None
        except PermissionError:
            # Those who may list only some prefixes get 403, not 404, for a key that is not there.
            if not _is_folder(url):
                raise
            known[url] = None
    version: Version | None = known[url]
    if version is None:
        raise FileNotFoundError(errno.ENOENT, "no such object", url)
    return version


def _is_folder(url: str) -> bool:
    try:
        return bool(below(url))
    except PermissionError:
        return False


def below(folder: str) -> list[str]:
    """The URLs of all objects under a folder."""
    known, home = _listings.get(), split_url(folder)[0]
    known = {} if known is None else known
    if f"{folder}/" not in known:
        try:
            found = call(folder, lambda store, key: store.list(key))
        except FileNotFoundError:
            found = []
        objects = {f"{home}/{key}": version for key, version in found}
        # Consoles and some servers keep an empty object for each folder.
        folders = {folder, *map(os.path.dirname, objects)}
        known[f"{folder}/"] = [url for url in objects if url not in folders]
        known.update({url: objects[url] for url in known[f"{folder}/"] if objects[url]})
    urls: list[str] = known[f"{folder}/"]
    return urls


def get(url: str, version: Version, start: int, end: int) -> bytes:
    """All of a range, as far as the object reaches, or an error."""
    end = min(end, version.size)
    if start >= end:
        return b""
    known = _listings.get()
    if known is None or version.size > _SMALL_BYTES:
        return _get(url, version, start, end)
    # A scan looks at a file several times, and a request costs more than a small object does.
    if known.get("last", ())[:2] != (url, version):
        known["last"] = url, version, _get(url, version, 0, version.size)
    return bytes(known["last"][2][start:end])


def _get(url: str, version: Version, start: int, end: int) -> bytes:
    return call(url, partial(_range, version, start, end))


def get_many(
    wanted: Sequence[tuple[str, Version, int, int]], at_once: int
) -> list[bytes | OSError]:
    """For each (URL, version, start, end), what `get` returns or raises."""
    calls = [(url, partial(_range, version, start, end)) for url, version, start, end in wanted]
    return call_many(calls, at_once)


def _range(version: Version, start: int, end: int, store: Store, key: str) -> bytes:
    end = min(end, version.size)
    content = store.get(key, start, end, version) if start < end else b""
    if len(content) != max(end - start, 0):
        raise OSError(errno.EIO, "the server sent only part of a range")
    return content


def pinned(url: str) -> str:
    """The URL of what this one holds now: on the hub, it names a commit."""
    return f"{split_url(url)[0]}/{call(url, lambda store, key: store.pinned(key))}".rstrip("/")


class RangeFile(io.RawIOBase):
    """One version of an object. With `ahead`, requests double in size while reads are in order."""

    def __init__(self, url: str, ahead: int = 0) -> None:
        self._url, self._version, self._position = url, head(url), 0
        self._ahead, self._start, self._held = ahead, 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._version.size)[whence]
        return self._position

    def readall(self) -> bytes:
        content = get(self._url, self._version, self._position, self._version.size)
        self._position += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        start, held = self._position, len(self._held)
        if not 0 <= start - self._start < held or not self._ahead:
            in_order = self._ahead and start == self._start + held
            size = max(len(buffer), min(2 * held, _PART_BYTES) if in_order else 0, self._ahead)
            self._start, self._held = start, get(self._url, self._version, start, start + size)
        content = memoryview(self._held)[start - self._start :][: len(buffer)]
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def download(url: str, folder: os.PathLike[str]) -> BinaryIO:
    """A whole copy in a file with no name, so that no part of one can be left behind."""
    version, copy = head(url), tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def fetch(start: int, store: Store, key: str) -> None:
        content = _range(version, start, start + _PART_BYTES, store, key)
        if os.pwrite(copy.fileno(), content, start) != len(content):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    parts = [(url, partial(fetch, start)) for start in range(0, version.size, _PART_BYTES)]
    for failure in filter(None, call_many(parts, _PARTS_AT_ONCE, needs_all=True)):
        raise failure
    return copy
