"""Types for CSV columns. A column is a number only if that loses nothing in any of its cells."""

from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from loaders.formats.base import File
from loaders.formats.text.cells import is_unnamed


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
_MARKS = {"float": ".", "comma": ","}
_GROUPED = r"0|-?[1-9]\d{0,2}([.,]\d{3})?"
_SEPARATED = r"-?\d{1,3}([.,' \x{a0}\x{202f}]\d{3})+([.,]\d+)?"


@dataclass
class _Column:
    candidates: list[str]
    filled: int = 0
    numeric: int = 0
    marked: bool = False
    """Some cell has a dot or a comma."""
    marks: set[str] = field(default_factory=set)
    """The decimal marks of cells in which they cannot be separating thousands."""
    first_text: tuple[int, str] | None = None
    """The line and text of the first cell that is no number."""


@dataclass
class CellTypes:
    file: File
    columns: dict[str, _Column] = field(default_factory=dict)
    decimal_commas: bool = False

    def add(self, batch: pa.RecordBatch, numbers: list[int], decimal_commas: bool) -> None:
        self.decimal_commas = decimal_commas
        for name, cells in zip(batch.schema.names, batch.columns, strict=True):
            kinds = [kind for kind in _PATTERNS if decimal_commas or kind != "comma"]
            column = self.columns.setdefault(name, _Column(kinds))
            values = _trimmed(cells)
            numeric = _matches(values, "|".join(_PATTERNS[k] for k in kinds if k != "bool"))
            column.filled += len(values) - values.null_count
            column.numeric += pc.or_(numeric, _matches(values, _SEPARATED)).true_count
            if decimal_commas:
                column.marked |= bool(_matches(values, ".*[.,].*").true_count)
                column.marks |= _sure_marks(values)
            if column.first_text is None and (at := numeric.index(False).as_py()) >= 0:
                column.first_text = numbers[at], cells[at].as_py()
            column.candidates = [kind for kind in column.candidates if _fits(values, kind)]

    def decide(self) -> dict[str, str]:
        """Each column's type. Those with neither a name nor any content are left out."""
        types = {
            name: next(iter(column.candidates), "text") if column.filled else "blank"
            for name, column in self.columns.items()
            if column.filled or not is_unnamed(name)
        }
        for name, kind in types.items():
            column = self.columns[name]
            if self.decimal_commas and kind in _MARKS and column.marked and not column.marks:
                self._check_mark(name, _MARKS[kind])
            if kind == "text" and column.first_text and 2 * column.numeric >= column.filled:
                self.file.warnings.append(
                    f"In {self.file.path}, {name!r} is read as text, because line "
                    f"{column.first_text[0]:,} holds {column.first_text[1][:40]!r}. "
                    "A missing number should be an empty cell."
                )
        return types

    def _check_mark(self, name: str, mark: str) -> None:
        """A column of numbers like 1.200 cannot tell what they mean, but its neighbours may."""
        marks = {found for column in self.columns.values() for found in column.marks}
        if marks and mark not in marks:
            raise self.file.bad(
                f"marks decimals with {marks.pop()!r}, so {mark!r} in {name!r} may separate "
                "thousands",
                "Save its numbers without separators.",
            )
        if not marks:
            self.file.warnings.append(
                f"In {self.file.path}, {mark!r} in {name!r} is read as a decimal mark. "
                "If it separates thousands, save the numbers without it."
            )


def _sure_marks(values: pa.Array) -> set[str]:
    sure = values.filter(pc.invert(_matches(values, _GROUPED)))
    patterns = {".": r"-?[\d,]*\.\d*([eE].*)?", ",": r"-?[\d.]*,\d*([eE].*)?"}
    return {mark for mark, pattern in patterns.items() if _matches(sure, pattern).true_count}


def convert(cells: pa.Array, kind: str) -> pa.Array:
    if kind == "text":
        return cells
    if kind == "blank":  # Other shards may tell its type.
        return pa.nulls(len(cells))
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
        converted = convert(values, kind)
    except pa.ArrowInvalid:
        return False
    # An exponent can be past what a float64 holds.
    infinities = pc.is_inf(converted).true_count if kind in _MARKS else 0
    return not infinities or bool(infinities == _matches(values, "(?i:.*inf.*)").true_count)
