"""Cells that hold base64, in the usual or the URL-safe alphabet, with or without padding."""

import binascii
from collections.abc import Iterable, Sequence

import pyarrow as pa

from loaders.columns import Ints
from loaders.errors import unknown
from loaders.formats.base import File

_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def check_names(file: File, names: Sequence[str]) -> None:
    """A file with no columns at all is empty, and lacks none."""
    for name in file.options.base64:
        if names and name not in names:
            raise unknown("column", name, f"For --base64, {file.path}", names)


def decode(cell: bytes) -> bytes | None:
    """An empty cell is None."""
    try:
        return binascii.a2b_base64(cell, strict_mode=True) or None
    except binascii.Error:
        usual = b"".join(cell.splitlines()).strip().translate(_URL_SAFE)
        return binascii.a2b_base64(usual + b"=" * (-len(usual) % 4), strict_mode=True) or None


def decode_column(
    file: File, name: str, cells: Iterable[bytes], numbers: Ints | Sequence[int]
) -> pa.Array:
    """`numbers` are the cells' lines."""
    values: list[bytes | None] = []
    try:
        values.extend(map(decode, cells))
    except binascii.Error as error:
        raise file.bad(
            f"line {numbers[len(values)]:,} has a cell {name!r} that is not base64 ({error})",
            "Repair it, or leave the column out of --base64.",
        ) from None
    return pa.array(values, pa.large_binary())
