"""Types for CSV columns. A column is a number only if that loses nothing in any of its cells."""

import re
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from loaders.formats.base import File


def _decimal(mark: str) -> str:
    # No leading zeros, and a whole part that a float64 holds exactly.
    whole = r"(0|[1-9]\d{0,14})"
    exponent = r"[eE][-+]\d{1,3}|[eE]\d\d?"
    return rf"-?({whole}({mark}\d*)?|{mark}\d+)({exponent})?|(?i:nan|[-+]?inf(inity)?)"


_PATTERNS = {
    "bool": "(?i:true|false)",
    "int": r"0|-?[1-9]\d*",
    "float": _decimal(r"\."),
    "comma": _decimal(","),
}
_GROUPED = r"-?[1-9]\d{0,2}(\.\d{3})?"


@dataclass
class _Column:
    candidates: list[str]
    filled: int = 0
    numeric: int = 0
    grouped: bool = True
    """Every dot could be a thousands separator."""
    spoiler: tuple[int, str] | None = None
    """The line and text of the first cell that is no number."""


@dataclass
class CellTypes:
    file: File
    columns: dict[str, _Column] = field(default_factory=dict)

    def add(self, batch: pa.RecordBatch, numbers: list[int], decimal_commas: bool) -> None:
        for name, cells in zip(batch.schema.names, batch.columns, strict=True):
            kinds = [kind for kind in _PATTERNS if decimal_commas or kind != "comma"]
            column = self.columns.setdefault(name, _Column(kinds))
            values = _trimmed(cells)
            numeric = _matches(values, f"{_PATTERNS['int']}|{_PATTERNS['float']}")
            column.filled += len(values) - values.null_count
            column.numeric += numeric.true_count
            column.grouped = column.grouped and not _matches(values, _GROUPED).false_count
            if column.spoiler is None and (at := numeric.index(False).as_py()) >= 0:
                column.spoiler = numbers[at], cells[at].as_py()
            column.candidates = [kind for kind in column.candidates if _fits(values, kind)]

    def decide(self) -> dict[str, str]:
        """Each column's type. Those with neither a name nor any content are left out."""
        types = {
            name: column.candidates[0] if column.filled and column.candidates else "text"
            for name, column in self.columns.items()
            if column.filled or not re.fullmatch(r"column_\d+", name)
        }
        for name, kind in types.items():
            column = self.columns[name]
            if kind == "float" and column.grouped and "comma" in types.values():
                raise self.file.bad(
                    f"has decimal commas, so the dots in {name!r} may separate thousands",
                    "Save its numbers without separators.",
                )
            if kind == "text" and column.spoiler and 2 * column.numeric >= column.filled:
                self.file.warnings.append(
                    f"In {self.file.path}, {name!r} is read as text, because line "
                    f"{column.spoiler[0]:,} holds {column.spoiler[1][:40]!r}. "
                    "A missing number should be an empty cell."
                )
        return types


def convert(cells: pa.Array, kind: str) -> pa.Array:
    if kind == "text":
        return cells
    values = _trimmed(cells)
    if kind == "bool":
        return pc.equal(pc.utf8_lower(values), "true")
    if kind == "comma":
        values = pc.replace_substring(values, ",", ".")
    return values.cast(pa.int64() if kind == "int" else pa.float64())


def _trimmed(cells: pa.Array) -> pa.Array:
    values = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.equal(values, ""), None, values)


def _matches(values: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(values, f"^({pattern})$")


def _fits(values: pa.Array, kind: str) -> bool:
    if _matches(values, _PATTERNS[kind]).false_count:
        return False
    try:
        convert(values, kind)
    except pa.ArrowInvalid:
        return False
    return True
