"""The lines around a table's rows: a title, a header that is none, units and totals.

Only a title is left out. The others could be data, so they stay, with a warning.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from loaders.formats.base import File
from loaders.formats.text.cells import NAME_THEM

FIRST_ROWS = 50
"""How many rows these checks look at, besides the last."""

_MOST_TITLE_ROWS = 10
_NUMBER = re.compile(r"[-+]?[\d.,]*\d\.?([eE][-+]?\d+)?")
_NAME = re.compile(r"[^\W\d][\w ()%./-]{0,40}")
_MISSING = re.compile(r"#?n/?a|nan|null|none|[-+]?inf|[-?]*", re.IGNORECASE)
_TOTAL = re.compile(
    r"((grand|sub) ?)?totals?|sum|summe|gesamt|totale|итого|合计|合計", re.IGNORECASE
)
_DATA = re.compile(
    r"(?P<url>\w+://\S+)|(?P<file>\S+\.(?i:jpe?g|png|webp|wav|flac|mp[34]|txt|npy))"
    r"|(?P<date>\d{4}-\d\d-\d\d.*)|(?P<sentence>\S+( +\S+){4,}|\S+( +\S+)+[.!?]|.+[\u3002\uff1f])"
)


class Row(NamedTuple):
    line: int
    cells: Sequence[str]

    @property
    def filled(self) -> list[str]:
        return [text for cell in self.cells if (text := cell.strip())]


def title_lines(rows: Sequence[Row], or_refused: bool) -> int:
    """How many lines stand above the header, given the first rows that have any content.

    `or_refused` says that the file cannot be read otherwise, so that weaker signs will do.
    """
    for at in range(1, min(len(rows), _MOST_TITLE_ROWS + 1)):
        above, header, below = rows[:at], rows[at], rows[at + 1 :]
        width, names = len(header.cells), header.filled
        if len(names) < max(2, width - 2) or any(map(_is_number, names)):
            continue
        if 2 * sum(len(row.cells) == width for row in below) < len(below):
            continue
        is_apart = header.line > above[-1].line + 1 and all(
            row.line == header.line + 1 for row in below[:1]
        )
        if all(_is_title(row, header, is_apart) for row in above) and (
            is_apart
            or _number_columns(below, width)
            or (or_refused and all(_NAME.fullmatch(cell) for cell in header.cells if cell))
        ):
            return header.line - 1
    return 0


def _is_title(row: Row, header: Row, is_apart: bool) -> bool:
    # pandas leaves the first cell of a header empty, above its index.
    count = len(row.filled) if row.cells[0].strip() else math.inf
    is_unlike = count <= 2 < len(header.filled) or len(row.cells) != len(header.cells)
    return count == 1 or (is_apart and is_unlike)


def note_margins(file: File, names: Sequence[str], first: list[Row], last: list[Row]) -> None:
    """Given the table's first and last rows, each with a cell for each name."""
    if not file.options.columns and (name := _data_among(names, first)):
        file.warnings.append(
            f"The first line of {file.path} is taken as its header, though {name[:40]!r} looks "
            f"like data. {NAME_THEM}"
        )
    if not (first and last):
        return
    for row, what in (first[0], _as_units(first)), (last[-1], _as_totals(first, last[-1])):
        if what:
            file.warnings.append(
                f"{file.path} line {row.line:,} looks like {what}, but is read as a row. "
                "If it is none, remove it."
            )


def note_title(file: File, lines: int) -> None:
    if lines:
        file.warnings.append(
            f"The header of {file.path} is taken from line {lines + 1}. What stands above it "
            "is left out as a title. If that is wrong, name the cells with --columns a,b,c."
        )


def _is_number(text: str) -> bool:
    return len(text) < 40 and _NUMBER.fullmatch(text) is not None


def _number_columns(rows: Sequence[Row], width: int) -> list[int]:
    columns = zip(*(row.cells for row in rows if len(row.cells) == width), strict=True)
    texts = (
        [t for cell in cells if not _MISSING.fullmatch(t := cell.strip())] for cells in columns
    )
    return [at for at, some in enumerate(texts) if some and all(map(_is_number, some))]


def _kind(text: str) -> str | None:
    return found.lastgroup if (found := _DATA.fullmatch(text.strip()[:1000])) else None


def _data_among(names: Sequence[str], first: list[Row]) -> str | None:
    """A name that is like the cells below it."""
    # pandas numbers the columns of a frame that has no names.
    numbers = [name for name in names if _is_number(name)]
    if numbers and (len(numbers) == 1 or numbers != list(map(str, range(len(numbers))))):
        return numbers[0]
    for at, name in enumerate(names):
        if (kind := _kind(name)) and (
            not first or any(_kind(row.cells[at]) == kind for row in first)
        ):
            return name
    return None


def _as_units(first: list[Row]) -> str:
    top = first[0]
    cells = [top.cells[at].strip() for at in _number_columns(first[1:], len(top.cells))]
    # Numbers that are missing from a row of data are no sign, but a row of nothing but dashes is.
    has_data = not all(map(_MISSING.fullmatch, top.filled))
    if (
        not cells
        or any(map(_is_number, top.filled))
        or (has_data and all(map(_MISSING.fullmatch, cells)))
    ):
        return ""
    return "units or more of the header"


def _as_totals(first: list[Row], last: Row) -> str:
    above = [row for row in first if row.line < last.line]
    if not above or not any(map(_is_number, last.filled)):
        return ""
    words = [text for text in last.filled if not _is_number(text)]
    if len(words) == 1 and _TOTAL.fullmatch(words[0].rstrip(":")):
        return "totals"
    # With no label, it lacks a cell that the others have, and holds their sum.
    columns = list(zip(last.cells, *(row.cells for row in above), strict=True))
    has_gap = any(not cell.strip() and all(map(str.strip, rest)) for cell, *rest in columns)
    return "totals" if has_gap and len(above) > 1 and any(map(_starts_with_sum, columns)) else ""


def _starts_with_sum(cells: Sequence[str]) -> bool:
    try:
        total, *parts = map(float, cells)
    except ValueError:
        return False
    return total != 0 and math.isclose(total, sum(parts))
