"""Read compressed files as if they were not: every frame, or an error."""

import bz2
import gzip
import io
import lzma
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa

from loaders import settings, storage
from loaders.errors import ShardcatError, reason
from loaders.storage.scratch import scratch_folder

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")


def split_name(path: str) -> tuple[str, str]:
    """A file's stem, and its lower-case extension under any compression."""
    stem, suffix = os.path.splitext(os.path.basename(path))
    if suffix.lower() in SUFFIXES:
        stem, suffix = os.path.splitext(stem)
    return stem, suffix.lower()


def _open_zstd(file: BinaryIO) -> Any:
    return zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})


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


def _opener(head: bytes) -> Callable[[BinaryIO], Any] | None:
    if head.startswith(b"\x1f\x8b\x08"):
        return lambda file: gzip.GzipFile(fileobj=file)
    skippable_frame = head[1:4] == b"\x2a\x4d\x18" and head[0] >> 4 == 5
    if head.startswith(b"\x28\xb5\x2f\xfd") or skippable_frame:
        return _open_zstd
    if head.startswith(b"BZh") and head[4:10] == b"1AY&SY":
        return partial(_Streams, bz2.BZ2Decompressor)
    return partial(_Streams, lzma.LZMADecompressor) if head.startswith(b"\xfd7zXZ\0") else None


def is_compressed(path: str) -> bool:
    return _opener(storage.read_range(path, 0, 10)) is not None


class _Checked(io.RawIOBase):
    """A decompressor that names its file in errors and stops at the limits."""

    def __init__(self, path: str, packed: BinaryIO, stream: Any) -> None:
        self._path, self._packed, self._stream, self._size = path, packed, stream, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self._stream.readinto(buffer)
        except (EOFError, OSError, zlib.error, zstd.ZstdError, lzma.LZMAError) as error:
            if getattr(error, "errno", None):
                raise
            raise ShardcatError(
                f"{self._path} is cut short or damaged after {self._size:,} decompressed bytes "
                f"({reason(error)}). Fetch or write it again."
            ) from error
        self._size += count
        settings.check_unpacked(self._path, self._size, self._packed.tell(), settings.STREAM_GRACE)
        return count


@contextmanager
def open_stream(path: str, whole: bool = False) -> Iterator[BinaryIO]:
    """The file's bytes, decompressed if its content says that they are compressed.

    `whole` says that all will be read, so that an object is better fetched in one go.
    """
    with (storage.open_local if whole else storage.open_file)(path) as file:
        opener = _opener(file.read(10))
        file.seek(0)
        if opener is None:
            yield file
        else:
            with opener(file) as stream:
                yield io.BufferedReader(_Checked(path, file, stream))


@contextmanager
def open_content(path: str) -> Iterator[BinaryIO]:
    """A real file with the decompressed bytes: the file itself, or a nameless scratch copy."""
    with open_stream(path, whole=True) as stream:
        if stream.seekable():
            yield stream
            return
        with tempfile.TemporaryFile(dir=scratch_folder()) as copy:
            shutil.copyfileobj(stream, copy, 1 << 20)
            copy.flush()
            yield copy


def map_content(path: str) -> pa.Buffer:
    """The file's decompressed bytes as memory."""
    if not is_compressed(path):
        return storage.map_file(path)
    with open_content(path) as copy:
        return storage.map_file(f"/dev/fd/{copy.fileno()}")
