"""Read one file of a zip: whole, by ranges, or as a map.

Whatever reads all of a member in order checks it against its checksum. `zipfile` is not used for
this: it seeks in a stored member by reading it, and would ask a store several times for each.
"""

import io
import os
import shutil
import struct
import tempfile
import threading
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import BinaryIO

import pyarrow as pa
import xxhash
from isal import isal_zlib

from loaders import settings
from loaders.errors import RowError, reason
from loaders.storage.cache import Cache
from loaders.storage.hashing import InOrder
from loaders.storage.objects import Lookup
from loaders.storage.ranged import Get, Ranged
from loaders.storage.scratch import scratch_folder
from loaders.storage.zips.archive import Archive
from loaders.storage.zips.directory import MEMBER_MARK, Directory

_HEADER = struct.Struct("<4s22xHH")  # The mark, and the lengths of the name and extras after it.
_LONGEST_HEADER = _HEADER.size + 2 * 0xFFFF
_SMALL_BYTES = 128 << 10
_STEP_BYTES = 64 << 10
_BLOCK_BYTES = 1 << 20
_KEPT_COPIES = 4


class Member:
    """Making it reads nothing. Threads and forks may share it, but not the files that it opens."""

    def __init__(
        self, path: str, archive: Archive, name: str, directory: Directory, lookup: Lookup
    ) -> None:
        self.path, self.archive, self._name = path, archive, name
        self._directory, self._place = directory, directory.places[name]
        self._get = partial(archive.get, lookup)
        self.entry = directory.entry(self._place)

    @property
    def is_stored(self) -> bool:
        """Whether its bytes lie in the zip as they are."""
        return self.entry.method == zipfile.ZIP_STORED

    @property
    def is_mapped(self) -> bool:
        """Whether `map` shows the zip itself. Nothing then looks at the checksum."""
        return self.is_stored and not self.archive.is_remote

    @property
    def start(self) -> int:
        """Where its bytes start in the zip. The first to ask reads its header."""
        self._check_readable()
        if not (start := int(self._directory.starts[self._place])):
            offset = self.entry.offset
            start = offset + self._header_size(self._get(offset, offset + _HEADER.size))
        return start

    def read(self) -> bytes:
        """All of it, by one read of the zip."""
        self._check_readable()
        offset, packed, size, _, _, end = self.entry
        found = self._get(offset, min(end, offset + _LONGEST_HEADER + packed))
        start = self._header_size(found)
        body = memoryview(found)[start : start + packed]
        content = bytes(body) if self.is_stored else _Inflater(self.path).unpack(body, size + 1)
        self._check_sum(len(content), isal_zlib.crc32(content))
        return content

    def ranges(self) -> Get:
        """If it is deflated, a range costs all that lies between the last one's end and its own.

        Going back starts from the member's beginning again.
        """
        if self.entry.size <= _SMALL_BYTES and not (self.is_mapped and self.entry.size):
            content = self.read()
            return lambda start, end: content[start:end]
        size, crc = self.entry.size, 0

        def add(content: memoryview) -> None:
            nonlocal crc
            crc = isal_zlib.crc32(content, crc)

        def note(start: int, content: bytes) -> bytes:
            seen.note(start, content)
            if seen.done == size:
                self._check_sum(size, crc)
            return content

        seen, body = InOrder(add), partial(self._body, self.start)
        if self.is_stored:
            return lambda start, end: note(start, body(start, end))
        return _Inflated(self.path, size, Ranged(self.entry.packed, body, self._ahead), note)

    def open(self) -> BinaryIO:
        ahead = self._ahead if self.is_stored else 0
        return io.BufferedReader(Ranged(self.entry.size, self.ranges(), ahead), _STEP_BYTES // 2)

    def copy(self) -> BinaryIO:
        """Unpacked, in a file with no name."""
        copy = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
        try:
            with self.open() as file:
                shutil.copyfileobj(file, copy, _BLOCK_BYTES)
            copy.seek(0)
        except BaseException:
            copy.close()
            raise
        return copy

    def map(self) -> pa.Buffer:
        if self.is_mapped:
            return self.archive.mapped(start := self.start, start + self.entry.size)
        if self.entry.size <= _SMALL_BYTES:
            return pa.py_buffer(self.read())
        kept = _kept(os.getpid(), self._spelled)
        with kept.lock:
            if kept.content is None:
                with self.copy() as copy, pa.memory_map(f"/dev/fd/{copy.fileno()}") as file:
                    kept.content = file.read_buffer()
            return kept.content

    def check(self) -> None:
        """Refuse it if it is damaged. It is read through."""
        with self.open() as file:
            while file.read(_BLOCK_BYTES):
                pass

    def check_once(self) -> None:
        """The same, unless it was found whole in this version of the zip, on this machine."""

        def passes() -> bool:
            self.check()
            return True

        if self._directory.are_sound[self._place]:
            return
        if self.entry.size <= _BLOCK_BYTES:  # It is read sooner than the cache is asked.
            return self.check()
        Cache().once(f"member-{xxhash.xxh3_128_hexdigest(self._spelled)}", passes)
        self._directory.are_sound[self._place] = True

    @property
    def _spelled(self) -> bytes:
        """Differs between members, and between versions of their zip."""
        return ascii((self.path, self.archive.version)).encode()

    @property
    def _ahead(self) -> int:
        return _STEP_BYTES if self.archive.is_remote else 0

    def _body(self, origin: int, start: int, end: int) -> bytes:
        end = min(end, self.entry.packed)
        return self._get(origin + start, origin + end) if start < end else b""

    def _check_readable(self) -> None:
        if fault := self._directory.faults.get(self._name):
            raise self._directory.refusal(self._name, fault)
        if not self.is_stored:
            size, packed = self.entry.size, self.entry.packed
            settings.check_unpacked(self.path, size, packed, settings.STREAM_GRACE)
        elif self.entry.size != self.entry.packed:
            raise _damaged(self.path, "its two sizes differ")

    def _header_size(self, found: bytes) -> int:
        if len(found) < _HEADER.size or not found.startswith(MEMBER_MARK):
            raise _damaged(self.path, "it has no header")
        size: int = _HEADER.size + sum(_HEADER.unpack_from(found)[1:])
        if self.entry.offset + size + self.entry.packed > self.entry.end:
            raise _damaged(self.path, "it overlaps what follows it")
        self._directory.starts[self._place] = self.entry.offset + size
        return size

    def _check_sum(self, size: int, crc: int) -> None:
        if (size, crc) != (self.entry.size, self.entry.crc):
            raise _damaged(self.path, "it fails its checksum")
        self._directory.are_sound[self._place] = True


def _damaged(path: str, why: str) -> RowError:
    return RowError(f"{path} is damaged: {why}. Fetch or write the zip again.")


class _Inflater:
    def __init__(self, path: str) -> None:
        self._path, self.stream = path, isal_zlib.decompressobj(-isal_zlib.MAX_WBITS)

    def unpack(self, packed: bytes | memoryview, most: int) -> bytes:
        try:
            return self.stream.decompress(packed, most)
        except isal_zlib.error as error:  # type: ignore[misc]  # Its stub mistypes it.
            raise _damaged(self._path, reason(error)) from None


class _Inflated:
    """Ranges of a deflated member. It never unpacks more than the size that the zip declares."""

    def __init__(
        self, path: str, size: int, packed: Ranged, note: Callable[[int, bytes], bytes]
    ) -> None:
        """`note` is shown all that is unpacked, with its start, and gives it back."""
        self._path, self._size, self._packed, self._note = path, size, packed, note
        self._inflater, self._position = _Inflater(path), 0

    def __call__(self, start: int, end: int) -> bytes:
        if start >= (end := min(end, self._size)):
            return b""
        if start < self._position:
            self._inflater, self._position = _Inflater(self._path), self._packed.seek(0)
        while self._position < start:
            self._next(start)
        parts = []
        while self._position < end:
            parts.append(self._next(end))
        return b"".join(parts)

    def _next(self, end: int) -> bytes:
        stream, start = self._inflater.stream, self._position
        packed = stream.unconsumed_tail or self._packed.read(_STEP_BYTES)
        content = self._inflater.unpack(packed, min(end - start, _BLOCK_BYTES))
        if not content and (stream.eof or not packed):
            raise _damaged(self._path, "it ends early")
        self._position += len(content)
        return self._note(start, content)


@dataclass
class _Kept:
    lock: threading.Lock = field(default_factory=threading.Lock)
    content: pa.Buffer | None = None


@lru_cache(maxsize=_KEPT_COPIES)
def _kept(process: int, member: bytes) -> _Kept:
    """Each piece of a Parquet file maps it anew, and must not unpack it anew."""
    return _Kept()
