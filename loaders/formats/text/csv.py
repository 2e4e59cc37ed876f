"""CSV with a header, separated by commas, semicolons, tabs or bars. It is read through the cache.

Python's strict reader cuts the rows, because Arrow's takes an unclosed quote in silence.
"""

import csv
import importlib.util
import io
import re
from collections.abc import Iterator
from functools import cache
from itertools import chain, islice
from types import ModuleType
from typing import BinaryIO

import pyarrow as pa

from loaders import settings
from loaders.errors import listed
from loaders.formats.base import Chunk, Fields, File, Format, Subset, chunk_of, narrowed
from loaders.formats.text.cells import (
    NAME_THEM,
    check_names,
    decode_column,
    header_cut,
    names_in,
    note_unnamed,
)
from loaders.formats.text.csv_types import CellTypes, convert
from loaders.formats.text.lines import open_utf8

_BATCH_ROWS = 8192
_SEPARATORS = ",;\t|"
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")


def scan(file: File) -> Iterator[Chunk]:
    file.layout.cached = True
    file.layout.extra["types"] = _types(file)
    for batch in batches(file, 0, None):
        file.layout.cache_bytes += batch.nbytes
        yield chunk_of(batch)


def batches(file: File, piece: int, fields: Fields) -> Iterator[pa.RecordBatch]:
    types = file.layout.extra.get("types") or _types(file)
    for batch, numbers, _ in _texts(file):
        batch = narrowed(batch.select(list(types)), fields)
        for at, name in enumerate(batch.schema.names):
            if name in file.options.base64:
                cells = batch.column(at).cast(pa.large_binary()).to_pylist()
                values = decode_column(file, name, cells, numbers)
            else:
                values = convert(batch.column(at), types[name])
            batch = batch.set_column(at, name, values)
        yield batch


def _types(file: File) -> dict[str, str]:
    """One type for each column, from all of its cells."""
    found = CellTypes(file)
    for batch, numbers, separator in _texts(file):
        found.add(batch, numbers, decimal_commas=separator == ";")
    types = found.decide()
    names = list(types)
    check_names(file, names)
    note_unnamed(file, names)
    # pandas numbers the columns of a frame that has no names.
    data = [name for name in names if _NUMBER.fullmatch(name)]
    counted = len(data) > 1 and data == [str(at) for at in range(len(data))]
    if data and not counted and not file.options.columns:
        file.warnings.append(
            f"The first line of {file.path} is taken as its header, though {data[0]!r} looks "
            f"like data. {NAME_THEM}"
        )
    return types


def _texts(file: File) -> Iterator[tuple[pa.RecordBatch, list[int], str]]:
    """Batches of cells as text, with their line numbers and the separator. At least one."""
    lines = _lines(file)
    head = list(islice(lines, 20))
    separator = _separator(head)
    rows = _rows(file, chain(head, lines), separator, _is_spaced(head, separator))
    first = next(rows, (1, []))
    names = file.options.columns or _header(file, first[1])
    if file.options.columns and first[1] not in ([], names):
        rows = chain([first], rows)
    while True:
        numbered = list(islice(rows, _BATCH_ROWS))
        for number, cells in numbered:
            if len(cells) != len(names):
                raise file.bad(
                    f"line {number:,} has {len(cells)} cells, not {len(names)} ({listed(names)})",
                    f"Remove any title above the header, and quote cells that hold {separator!r}.",
                )
        columns = list(zip(*(cells for _, cells in numbered), strict=True)) or [()] * len(names)
        arrays = [pa.array(column, pa.large_string()) for column in columns]
        yield pa.record_batch(arrays, names), [number for number, _ in numbered], separator
        if len(numbered) < _BATCH_ROWS:
            return


def _lines(file: File) -> Iterator[str]:
    longest = settings.LINE.value
    with open_utf8(file) as (stream, _):
        text = io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline="")
        for number, line in enumerate(iter(lambda: text.readline(longest + 3), ""), 1):
            if len(line) > longest + 2:
                raise settings.LINE.refusal(f"{file.path} line {number:,}")
            if not line.isascii() and re.search("[\udc80-\udcff]", line):
                raise file.bad(
                    f"line {number:,} is not UTF-8; the encoding may be Windows-1252",
                    "Save the file as UTF-8.",
                )
            yield line


def _separator(head: list[str]) -> str:
    """The one that Excel's `sep=` line names, or else the commonest in the first line."""
    if head and (named := re.fullmatch(r'"?sep=(.)"?\s*', head[0])):
        head[0] = "\n"
        return named[1]
    filled = [re.sub(r'"[^"]*"', "", line) for line in head if line.strip()]
    return max(_SEPARATORS, key=filled[0].count) if filled else ","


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
    module.field_size_limit(longest)
    return module


def _rows(
    file: File, lines: Iterator[str], separator: str, spaced: bool
) -> Iterator[tuple[int, list[str]]]:
    """Each row that has some content, with the line that it starts on."""
    own = _own_csv(max(settings.LINE.value, settings.LINE.default))
    reader = own.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    number = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield number, cells
            number = reader.line_num + 1
    except own.Error as error:
        raise file.bad(
            f"line {number:,} is not valid CSV ({error})",
            "Close its quotes, and double any quote inside a quoted cell.",
        ) from None


def _header(file: File, cells: list[str]) -> list[str]:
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
    options=("columns", "base64"),
    cut=header_cut,
    scan=scan,
    streams=True,
    batches=batches,
    mirror=lambda subset: subset.as_file(_write),
)
