"""The file formats. Each module both scans a shard and reads its rows; see `base.Format`."""

from importlib import import_module
from typing import cast

import pyarrow as pa

from loaders import storage
from loaders.errors import ShardcatError
from loaders.formats import compression
from loaders.formats.base import Format, Options
from loaders.formats.compression import split_name

_MODULES = {
    "parquet": "parquet",
    "arrow": "arrow",
    "jsonl": "text.jsonl",
    "tar": "tar.format",
    "tsv": "text.tsv",
    "csv": "text.csv",
    "pt": "tensor.pt",
    "npy": "tensor.npy",
    "bin": "tensor.bin",
    "images": "image_folder",
}
NAMES = tuple(_MODULES)
BY_OFFSET = ("jsonl", "tar", "tsv")
"""The formats whose rows a manifest finds by byte offset."""

_MAGIC = {
    b"PAR1": "parquet",
    b"PARE": "parquet",
    b"ARROW1\0\0": "arrow",
    b"\x93NUMPY": "npy",
}

_USERS = {
    "columns": ("tsv", "csv", "pt", "npy", "bin"),
    "base64": ("tsv", "csv"),
    "window": ("pt", "npy", "bin"),
    "dtype": ("bin",),
}


def get(name: str) -> Format:
    if name not in NAMES:
        raise ShardcatError(f"The format {name!r} is unknown to this version. Upgrade shardcat.")
    return cast(Format, import_module(f"loaders.formats.{_MODULES[name]}"))


def by_name(path: str) -> str | None:
    """The format that the extension suggests."""
    suffix = split_name(path)[1]
    return next((name for name in NAMES if suffix in get(name).SUFFIXES), None)


def unused_options(name: str, options: Options) -> list[str]:
    """Those that were given, and mean nothing to this format."""
    return [key for key, users in _USERS.items() if getattr(options, key) and name not in users]


def is_packed(path: str) -> bool:
    """Whether the name says that the file is compressed."""
    return path.lower().endswith((*compression.SUFFIXES, ".tgz", ".parquet"))


def detect(path: str, given: str | None = None) -> str:
    """The format of a file: as given, else by its content, else by its name."""
    if storage.read_range(path, 0, 41) == b"version https://git-lfs.github.com/spec/v":
        raise ShardcatError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if given or by_name(path) == "bin":
        return given or "bin"
    with compression.open_stream(path) as stream:
        head = stream.read(512)
    named = by_name(path)
    if head[257:262] == b"ustar" and b"\0" in head[:257]:
        return "tar"
    for magic, name in _MAGIC.items():
        if head.startswith(magic) and (named == name or not head.isascii() or b"\0" in head):
            return name
    if named:
        return named
    if head.startswith(b"\xff\xff\xff\xff") or _is_old_arrow_stream(path, head):
        return "arrow"
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")):
        return "jsonl"
    raise ShardcatError(
        f"Cannot tell the format of {path}. Pass --format with one of: {', '.join(NAMES)}."
    )


def _is_old_arrow_stream(path: str, head: bytes) -> bool:
    """Streams from before Arrow 0.15 start with the bare length of their schema."""
    if head[3:4] != b"\0":
        return False
    try:
        pa.ipc.open_stream(storage.map_file(path))
    except (pa.ArrowException, OSError):
        return False
    return True
