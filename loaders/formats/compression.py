"""The codecs. Compressed files are read as if they were not: every frame, or an error."""

import bz2
import gzip
import io
import lzma
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa
from isal import igzip, isal_zlib

from loaders import settings, storage
from loaders.errors import ShardcatError, raise_if_machine, reason
from loaders.storage import Lookup, zips
from loaders.storage.scratch import scratch_folder

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


class _Streams(io.RawIOBase):
    """Joined bzip2 or xz streams. Python's own readers stop in silence at a damaged later one."""

    def __init__(self, new: Callable[[], Any], file: BinaryIO) -> None:
        self._new, self._file, self._current = new, file, new()

    def readinto(self, buffer: Any) -> int:
        while True:
            packed = b""
            if self._current.eof:
                packed = self._current.unused_data.lstrip(b"\0")
                while not packed and (more := self._file.read(1 << 16)):
                    packed = more.lstrip(b"\0")
                if not packed:
                    return 0
                self._current = self._new()
            elif self._current.needs_input and not (packed := self._file.read(1 << 16)):
                raise EOFError("it ends within a stream")
            if data := self._current.decompress(packed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)


class _ShortReads(io.RawIOBase):
    """isal asks for 512 KiB at once. A look at the first lines would then fetch all that, and the
    limit on expansion would count it as unpacked."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def readinto(self, buffer: Any) -> int:
        count: int = self._file.readinto(memoryview(buffer)[: 1 << 16])
        return count


@dataclass(frozen=True)
class Codec:
    suffixes: tuple[str, ...]
    magic: bytes
    """A regular expression for the first ten bytes."""
    read: Callable[[BinaryIO], Any]
    write: Callable[[BinaryIO], Any]


_CODECS = (
    Codec(
        (".gz",),
        rb"\x1f\x8b\x08",
        lambda file: igzip.IGzipFile(mode="rb", fileobj=_ShortReads(file)),  # type: ignore[no-untyped-call]
        lambda file: gzip.GzipFile("", "wb", 6, file, mtime=0),
    ),
    Codec(
        (".zst", ".zstd"),
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # A frame, or a skippable one.
        partial(zstd.ZstdFile, options={zstd.DecompressionParameter.window_log_max: 31}),
        lambda file: pa.CompressedOutputStream(file, "zstd"),
    ),
    Codec(
        (".bz2",),
        rb"BZh.1AY&SY",
        partial(_Streams, bz2.BZ2Decompressor),
        partial(bz2.BZ2File, mode="wb"),
    ),
    Codec(
        (".xz",),
        rb"\xfd7zXZ\0",
        partial(_Streams, lzma.LZMADecompressor),
        partial(lzma.LZMAFile, mode="wb"),
    ),
)
_SUFFIXES = tuple(suffix for codec in _CODECS for suffix in codec.suffixes)
# isal raises OverflowError for a header that does not end.
_DAMAGE = (EOFError, OSError, OverflowError, isal_zlib.error, zstd.ZstdError, lzma.LZMAError)


def split_name(path: str) -> tuple[str, str]:
    """A file's stem, and its lower-case extension under any compression."""
    stem, suffix = os.path.splitext(os.path.basename(path))
    if suffix.lower() in _SUFFIXES:
        stem, suffix = os.path.splitext(stem)
    return stem, suffix.lower()


def is_named(path: str) -> bool:
    """Whether the file's name says that it is compressed."""
    return path.lower().endswith(_SUFFIXES)


def _codec_in(head: bytes) -> Codec | None:
    return next((codec for codec in _CODECS if re.match(codec.magic, head, re.DOTALL)), None)


def codec_of(path: str, lookup: Lookup) -> Codec | None:
    """What the file's content says that it is compressed with."""
    return _codec_in(storage.read_range(path, 0, 10, lookup))


def is_compressed(path: str, lookup: Lookup) -> bool:
    return codec_of(path, lookup) is not None


class _Checked(io.RawIOBase):
    """A decompressor that names its file in errors and stops at the limits."""

    def __init__(self, path: str, packed: BinaryIO, stream: Any, lookup: Lookup) -> None:
        self._path, self._packed, self._stream, self._size = path, packed, stream, 0
        # In a zip it is compressed twice, and the limit holds for both together.
        member = zips.member(path, lookup)
        self._share = member.entry.packed / member.entry.size if member else 1

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self._stream.readinto(buffer)
        except _DAMAGE as error:  # type: ignore[misc]  # isal's stub mistypes its error.
            if getattr(error, "errno", None):
                raise
            raise_if_machine(error, self._path)
            raise ShardcatError(
                f"{self._path} is cut short or damaged after {self._size:,} decompressed bytes "
                f"({reason(error)}). Fetch or write it again."
            ) from error
        self._size += count
        stored = int(self._packed.tell() * self._share)
        settings.check_unpacked(self._path, self._size, stored, settings.STREAM_GRACE)
        return count


@contextmanager
def open_stream(path: str, lookup: Lookup, whole: bool = False) -> Iterator[BinaryIO]:
    """The file's bytes, decompressed if its content says that they are compressed.

    `whole` says that all will be read, so that an object is better fetched in one go.
    """
    with (storage.open_local if whole else storage.open_file)(path, lookup) as file:
        codec = _codec_in(file.read(10))
        file.seek(0)
        if codec is None:
            yield file
        else:
            with codec.read(file) as stream:
                yield io.BufferedReader(_Checked(path, file, stream, lookup))


@contextmanager
def open_content(path: str, lookup: Lookup) -> Iterator[BinaryIO]:
    """A real file with the decompressed bytes: the file itself, or a nameless scratch copy."""
    with open_stream(path, lookup, whole=True) as stream:
        if stream.seekable():
            yield stream
            return
        with tempfile.TemporaryFile(dir=scratch_folder()) as copy:
            shutil.copyfileobj(stream, copy, 1 << 20)
            copy.flush()
            yield copy


def map_content(path: str, lookup: Lookup) -> pa.Buffer:
    """The file's decompressed bytes as memory."""
    if not is_compressed(path, lookup):
        return storage.map_file(path, lookup)
    with open_content(path, lookup) as copy:
        return storage.map_file(f"/dev/fd/{copy.fileno()}")
