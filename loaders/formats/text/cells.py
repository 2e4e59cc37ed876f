"""The cells of a CSV or TSV: column names from the first line, and base64 payload."""

import binascii
import re
from collections.abc import Iterable, Sequence

import pyarrow as pa

from loaders import settings
from loaders.arrays.columns import Ints
from loaders.arrays.names import distinct
from loaders.errors import ShardcatError, listed, unknown
from loaders.formats.base import File, Options
from loaders.formats.text.lines import text_cut

NAME_THEM = "If it has no header, name its cells with --columns a,b,c."

_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def names_in(file: File, cells: Sequence[str]) -> list[str]:
    """The header's names, all different. A cell with none is `column_<place>`."""
    settings.COLUMNS.check(len(cells), f"The count of columns in {file.path}")
    return distinct([cell.strip() or f"column_{at}" for at, cell in enumerate(cells, 1)])


def header_cut(options: Options) -> str:
    """With --columns, the first line is a row."""
    return text_cut(options, "no header" if options.columns else "")


def ragged(
    file: File, number: int, cells: Sequence[str], names: list[str], remedy: str
) -> ShardcatError:
    return file.bad(
        f"line {number:,} has {len(cells)} cells, not {len(names)} ({listed(names)}), "
        f"and starts with {cells[0][:40]!r}",
        remedy,
    )


def is_unnamed(name: str) -> bool:
    return re.fullmatch(r"column_\d+", name) is not None


def note_unnamed(file: File, filled: Sequence[str]) -> None:
    """Given the columns that are kept. Leading ones may lack a name, as pandas' index does."""
    named = [at for at, name in enumerate(filled) if not is_unnamed(name)]
    if named and not file.options.columns and len(named) < len(filled) - named[0]:
        file.warnings.append(
            f"{file.path} has values in columns that its first line does not name. "
            "If its header spans two lines, keep only one."
        )


def check_names(file: File, names: Sequence[str]) -> None:
    """A file with no columns at all is empty, and lacks none."""
    for name in file.options.base64:
        if names and name not in names:
            raise unknown("column", name, f"For --base64, {file.path}", names)


def decode(cell: bytes) -> bytes | None:
    """Base64 in the usual or the URL-safe alphabet, padded or not. An empty cell is None."""
    try:
        return binascii.a2b_base64(cell, strict_mode=True) or None
    except binascii.Error:
        usual = b"".join(cell.splitlines()).strip().translate(_URL_SAFE)
        return binascii.a2b_base64(usual + b"=" * (-len(usual) % 4), strict_mode=True) or None


def decode_column(
    file: File, name: str, cells: Iterable[bytes], numbers: Ints | Sequence[int], first_row: int
) -> pa.Array:
    """A value for each row from `first_row` on. `numbers` are their lines."""
    values: list[bytes | None] = []
    for at, cell in enumerate(cells):
        try:
            values.append(decode(cell))
        except binascii.Error as error:
            problem = f"line {numbers[at]:,} has a cell {name!r} that is not base64 ({error})"
            remedy = "Repair it, or leave the column out of --base64."
            file.skip(first_row + at, file.bad(problem, remedy))
            values.append(None)
    return pa.array(values, pa.large_binary())
