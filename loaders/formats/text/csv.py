"""CSV with a header, separated by commas, semicolons, tabs or bars. It is read through the cache.

Python's strict reader cuts the rows, because Arrow's takes an unclosed quote in silence.
"""

import csv
import importlib.util
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain, count, islice
from types import ModuleType
from typing import Any, BinaryIO

import pyarrow as pa

from loaders import settings
from loaders.errors import ShardcatError
from loaders.formats.base import Chunk, Fields, File, Format, Subset, chunk_of, narrowed
from loaders.formats.text.cells import (
    check_names,
    decode_column,
    header_cut,
    names_in,
    note_unnamed,
    ragged,
)
from loaders.formats.text.csv_types import CellTypes, convert
from loaders.formats.text.lines import not_utf8, open_utf8
from loaders.formats.text.margins import FIRST_ROWS, Row, note_margins, note_title, title_lines

_BATCH_ROWS = 8192
_SEPARATORS = ",;\t|"
_UNDECODED = re.compile("[\udc80-\udcff]")

_Cells = list[str] | ShardcatError
"""A row, or why it is bad."""


@dataclass(frozen=True)
class _Texts:
    """Consecutive rows, with their cells as text. A bad row is null."""

    batch: pa.RecordBatch
    first_row: int
    numbers: list[int]
    """The line that each starts on."""
    separator: str
    title: int
    """How many lines stand above the header."""

    def good_rows(self, start: int) -> list[Row]:
        """Up to FIRST_ROWS of them."""
        columns = (cells.to_pylist() for cells in self.batch.slice(start, FIRST_ROWS).columns)
        rows = zip(self.numbers[start:], zip(*columns, strict=True), strict=False)
        return [Row(number, cells) for number, cells in rows if None not in cells]


def scan(file: File) -> Iterator[Chunk]:
    file.layout.cached = True
    file.layout.extra |= _survey(file)
    for batch in batches(file, 0, None):
        file.layout.cache_bytes += batch.nbytes
        yield chunk_of(batch)


def batches(file: File, piece: int, fields: Fields) -> Iterator[pa.RecordBatch]:
    types = file.layout.extra.get("types") or _survey(file)["types"]
    for texts in _texts(file):
        batch = narrowed(texts.batch.select(list(types)), fields)
        for at, name in enumerate(batch.schema.names):
            if name in file.options.base64:
                cells = batch.column(at).fill_null("").cast(pa.large_binary()).to_pylist()
                values = decode_column(file, name, cells, texts.numbers, texts.first_row)
            else:
                values = convert(batch.column(at), types[name])
            batch = batch.set_column(at, name, values)
        yield batch


def _survey(file: File) -> dict[str, Any]:
    """The layout's notes: one type for each column, from all of its cells, and any title."""
    found, first, last = CellTypes(file), list[Row](), list[Row]()
    for texts in _texts(file):
        found.add(texts.batch, texts.numbers, decimal_commas=texts.separator == ";")
        first = first or texts.good_rows(0)
        last = texts.good_rows(max(len(texts.numbers) - 1, 0)) or last
    note_title(file, texts.title)
    note_margins(file, texts.batch.schema.names, first, last)
    types = found.decide()
    check_names(file, list(types))
    note_unnamed(file, list(types))
    return {"types": types} | ({"title": texts.title} if texts.title else {})


def _texts(file: File) -> Iterator[_Texts]:
    """At least one batch."""
    lines = _lines(file)
    head = list(islice(lines, FIRST_ROWS))
    named = re.fullmatch(r'"?sep=(.)"?\s*', head[0]) if head else None  # As Excel takes it.
    if named:
        head[0] = "\n"
    if "types" in file.layout.extra or file.options.columns:
        title = file.layout.extra.get("title", 0)
    else:
        title = _title(head, named[1] if named else _SEPARATORS)
    head[:title] = ["\n"] * title
    separator = named[1] if named else _separator(head, _SEPARATORS)
    rows = _rows(file, chain(head, lines), separator, _is_spaced(head, separator))
    first = next(rows, (1, []))
    names = file.options.columns or _header(file, *first)
    if file.options.columns and first[1] not in ([], names):
        rows = chain([first], rows)
    for start in count(0, _BATCH_ROWS):
        numbered = list(islice(rows, _BATCH_ROWS))
        arrays = _columns(file, numbered, start, names, separator)
        numbers = [number for number, _ in numbered]
        yield _Texts(pa.record_batch(arrays, names), start, numbers, separator, title)
        if len(numbered) < _BATCH_ROWS:
            return


def _columns(
    file: File, numbered: list[tuple[int, _Cells]], start: int, names: list[str], separator: str
) -> list[pa.Array]:
    def arrays(rows: list[Any]) -> list[pa.Array]:
        columns = list(zip(*rows, strict=True)) or [()] * len(names)
        return [pa.array(column, pa.large_string()) for column in columns]

    rows: list[Any] = [cells for _, cells in numbered]
    if set(map(type, rows)) <= {list} and set(map(len, rows)) <= {len(names)}:
        with suppress(UnicodeError):
            return arrays(rows)
    for at, (number, cells) in enumerate(numbered):
        if isinstance(cells, ShardcatError):
            error = cells
        elif _UNDECODED.search("".join(cells)):
            error = not_utf8(file, f"line {number:,}")
        elif len(cells) != len(names):
            remedy = f"Quote cells that hold {separator!r}, and remove lines that are no rows."
            error = ragged(file, number, cells, names, remedy)
        else:
            continue
        file.skip(start + at, error)
        rows[at] = [None] * len(names)
    return arrays(rows)


def _lines(file: File) -> Iterator[str]:
    """Bytes that are not UTF-8 come as lone surrogates, which Arrow then refuses."""
    longest = settings.LINE.value
    with open_utf8(file) as (stream, _):
        text = io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline="")
        for number, line in enumerate(iter(lambda: text.readline(longest + 3), ""), 1):
            if len(line) > longest + 2:
                raise settings.LINE.refusal(f"{file.path} line {number:,}")
            yield line


def _title(head: list[str], separators: str) -> int:
    """A title does not tell the separator, so each is tried unless the first line makes a table."""
    usual = _separator(head, separators)
    for separator in dict.fromkeys(usual + separators):
        reader = _own_csv(settings.LINE.value).reader(head, delimiter=separator)
        rows, number = list[Row](), 1
        for cells in reader:
            rows += [Row(number, cells)] if any(map(str.strip, cells)) else []
            number = reader.line_num + 1
        if title := title_lines(rows, or_refused=separator == usual):
            return title
        if separator == usual and len({len(row.cells) for row in rows}) == 1 < len(rows[0].cells):
            break
    return 0


def _separator(head: list[str], separators: str) -> str:
    """The commonest in the first line."""
    first = next((line for line in head if line.strip()), "")
    return max(separators, key=re.sub(r'"[^"]*"', "", first).count)


def _is_spaced(head: list[str], separator: str) -> bool:
    """Whether a space follows each separator of the first line, and so belongs to no cell."""
    first = next((line for line in head if line.strip()), "")
    return 0 < first.count(separator) == first.count(f"{separator} ")


@cache
def _own_csv(longest: int) -> ModuleType:
    """A second instance of Python's reader, since its limit on a cell's size is process-wide."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.field_size_limit(max(longest, settings.LINE.default))
    return module


def _rows(
    file: File, lines: Iterator[str], separator: str, spaced: bool
) -> Iterator[tuple[int, _Cells]]:
    """Each row that has some content, with the line that it starts on."""
    own, number = _own_csv(settings.LINE.value), 1
    reader = own.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield number, cells
                number = reader.line_num + 1
            return
        except own.Error as cause:
            error = file.bad(
                f"line {number:,} is not valid CSV ({cause})",
                "Close its quotes, and double any quote inside a quoted cell.",
            )
        if reader.line_num > number:  # The lines that its quote took in may be rows.
            raise error
        yield number, error
        number += 1


def _header(file: File, number: int, cells: _Cells) -> list[str]:
    if isinstance(cells, ShardcatError):
        raise cells
    if _UNDECODED.search("".join(cells)):
        raise not_utf8(file, f"line {number:,}")
    names = [cell.strip() for cell in cells]
    if len(names) > 1 and sum(map(bool, names)) == 1 and names[0]:
        raise file.bad(f"starts with the title {names[0]!r}", "Remove the lines above the header.")
    return names_in(file, names)


def _write(subset: Subset, out: BinaryIO) -> None:
    for number, batch in enumerate(subset.batches()):
        writer = csv.writer(text := io.StringIO())
        if not number and not subset.file.options.columns:
            writer.writerow(batch.schema.names)
        writer.writerows(zip(*batch.to_pydict().values(), strict=True))
        out.write(text.getvalue().encode())


FORMAT = Format(
    name="csv",
    suffixes=(".csv",),
    minor_suffixes=(".csv",),
    options=("columns", "base64", "encoding"),
    cut=header_cut,
    scan=scan,
    streams=True,
    batches=batches,
    mirror=lambda subset: subset.as_file(_write),
)
