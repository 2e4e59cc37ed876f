"""Tab-separated text. There is no quoting and no guessing: every cell is the text as typed."""

import os
import re
from collections.abc import Iterator
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from loaders import settings, storage
from loaders.arrays.columns import Ints
from loaders.errors import listed
from loaders.formats.base import Chunk, Fields, File, Format, Outputs, Subset, record_batch
from loaders.formats.text.cells import (
    NAME_THEM,
    check_names,
    decode,
    decode_column,
    header_cut,
    is_unnamed,
    names_in,
    note_unnamed,
)
from loaders.formats.text.lines import Lines, first_text, read_lines

_LONGEST_NAME = 200
_QUOTED = re.compile(rb'"(?:[^"]|"")*+"')
_split = methodcaller("split", b"\t")


def scan(file: File) -> Iterator[Chunk]:
    names, offsets, size = _names(file), [], 0
    check_names(file, names)
    kept = {name for name in names if not is_unnamed(name) or file.options.columns}
    file.layout.extra |= {"names": names} | ({"quoted": True} if _is_quoted(file) else {})
    for lines in _rows(file):
        rows: list[list[bytes]] = []
        try:
            rows.extend(map(_unquoted if _is_quoted(file) else _split, lines.texts))
        except ValueError as error:
            raise file.bad(
                f"line {lines.numbers[len(rows)]:,} {error}", "Pass --format csv."
            ) from None
        for cells, number in zip(rows, lines.numbers, strict=True):
            if len(cells) != len(names):
                raise file.bad(
                    f"line {number:,} has {len(cells)} cells, not {len(names)} ({listed(names)})",
                    "A TSV cell cannot hold a tab or a line break, and nothing may stand above "
                    "the header. Repair the line, or correct --columns.",
                )
        columns = zip(names, zip(*rows, strict=True), strict=False)
        # A tab at the end of every line makes a column with neither a name nor any content.
        values = {
            name: _column(file, name, cells, lines.numbers)
            for name, cells in columns
            if name in kept or any(cells)
        }
        kept.update(values)
        offsets.append(lines.offsets)
        size += int(lines.lengths.sum())
        yield Chunk(len(rows), values, spans=(lines.offsets, lines.lengths))
    file.layout.cache_bytes = size if file.layout.cached else 0
    note_unnamed(file, [name for name in names if name in kept])
    _compare_with_claims(file, np.concatenate([np.zeros(0, np.int64), *offsets]))


def batches(file: File, piece: int, fields: Fields) -> Iterator[pa.RecordBatch]:
    return (record_batch(lines.texts) for lines in _rows(file))


def parse(record: bytes, fields: Fields, file: File) -> dict[str, Any]:
    names = _names(file)
    cells = _unquoted(record) if _is_quoted(file) else _split(record)
    if len(cells) != len(names):
        raise ValueError(f"it has {len(cells)} cells, not {len(names)}")
    return {
        name: decode(cell) if name in file.options.base64 else cell.decode()
        for name, cell in zip(names, cells, strict=True)
        if fields is None or name in fields
    }


def _names(file: File) -> list[str]:
    names: list[str] | None = file.options.columns or file.layout.extra.get("names")
    if names is None and "names" not in file.memo:
        file.memo["names"] = _header(file)
    return file.memo["names"] if names is None else names


def _is_quoted(file: File) -> bool:
    """Whether every name in the header is in quotes, as R and some spreadsheets write them."""
    return "quoted" in file.layout.extra or "quoted" in file.memo


def _unquoted(line: bytes) -> list[bytes]:
    cells = _split(line)
    if any(cell.startswith(b'"') and not _QUOTED.fullmatch(cell) for cell in cells):
        raise ValueError("has a quoted cell that does not end at the next tab")
    return [cell[1:-1].replace(b'""', b'"') if cell.startswith(b'"') else cell for cell in cells]


def _header(file: File) -> list[str]:
    first = next((lines.texts[0] for lines in _filled(file) if lines.texts), None)
    if first is None:
        return []
    names = [name.strip() for name in _decoded(file, first, 1).split("\t", settings.COLUMNS.value)]
    if len(names) == 1 and re.search("[,;]", names[0]):
        raise file.bad("has no tab in its first line", "If it is a CSV, pass --format csv.")
    if all(re.fullmatch(r'".*"', name) for name in names):
        names, file.memo["quoted"] = [name[1:-1].replace('""', '"').strip() for name in names], True
    settings.COLUMNS.check(len(names), f"The count of columns in {file.path}")
    index = _line_index(file)
    if (index is not None and index[1][:1].tolist() == [0] and not _are_words(names)) or any(
        len(name) > _LONGEST_NAME or name.startswith(("{", "[")) or re.fullmatch(r"[-+.\d]+", name)
        for name in names
    ):
        raise file.bad("starts with a line that looks like data, not a header", NAME_THEM)
    if len(names) > 2 and sum(map(bool, names)) == 1:
        raise file.bad("starts with a title, not a header", "Remove the lines above the header.")
    return names_in(file, names)


def _are_words(names: list[str]) -> bool:
    return all(re.fullmatch(r"[^\W\d][\w ]*", name) for name in names)


def _filled(file: File) -> Iterator[Lines]:
    return (lines.without_blanks() for lines in read_lines(file))


def _rows(file: File) -> Iterator[Lines]:
    """The lines below the header. With --columns, only a line of those very names is one."""
    given, first = "\t".join(file.options.columns).encode(), True
    for lines in _filled(file):
        if first and lines.texts:
            first = False
            if not given or lines.texts[0] == given:
                lines = lines.take(range(1, len(lines.texts)))
        if lines.texts:
            yield lines


def _column(file: File, name: str, cells: tuple[bytes, ...], numbers: Ints) -> pa.Array:
    if name in file.options.base64:
        return decode_column(file, name, cells, numbers)
    try:
        return pa.array(cells, pa.large_binary()).cast(pa.large_string())
    except pa.ArrowInvalid:
        return pa.array([_decoded(file, *pair) for pair in zip(cells, numbers, strict=True)])


def _decoded(file: File, cell: bytes, number: int) -> str:
    try:
        return cell.decode()
    except UnicodeError:
        raise file.bad(f"line {number:,} is not UTF-8", "Save the file as UTF-8.") from None


def _line_index(file: File) -> tuple[str, Ints] | None:
    """The path and offsets of a line index beside the file. Unreadable ones have no offsets."""
    stem = os.path.splitext(file.path)[0]
    for path in (f"{stem}.lineidx", f"{stem}.lineidx.8b"):
        try:
            with storage.open_file(path) as index:
                content = index.read()
            if path.endswith(".8b"):
                return path, np.frombuffer(content, "<i8")
            return path, np.array(list(map(int, content.split())), np.int64)
        except FileNotFoundError:
            continue
        except (OSError, ValueError, OverflowError):
            return path, np.zeros(0, np.int64)
    return None


def _compare_with_claims(file: File, offsets: Ints) -> None:
    """The file's own bytes decide. What its line index or its name says otherwise is reported."""
    if (index := _line_index(file)) and not file.layout.cached:
        path, claimed = index
        with_header = len(claimed) == len(offsets) + 1 and not file.options.columns
        if not np.array_equal(claimed[int(with_header) :], offsets):
            file.warnings.append(
                f"{path} does not match {file.path} ({len(claimed):,} offsets for "
                f"{len(offsets):,} rows), and is ignored. It is stale, or counts characters."
            )
    named = re.search(r"-([1-9]\d*)\.tsv$", file.path)
    if named and file.options.columns and int(named[1]) != len(offsets):
        file.warnings.append(
            f"{file.path} has {len(offsets):,} rows, not the {int(named[1]):,} in its name."
        )


def _mirror(subset: Subset) -> Outputs:
    files = subset.as_file(_write)
    if storage.exists(f"{os.path.splitext(subset.file.path)[0]}.lineidx"):
        files[f"{os.path.splitext(subset.name)[0]}.lineidx"] = partial(_write_line_index, subset)
    return files


def _header_line(file: File) -> bytes:
    return b"" if file.options.columns else first_text(file).partition(b"\n")[0] + b"\n"


def _write(subset: Subset, out: BinaryIO) -> None:
    out.write(_header_line(subset.file))
    for record in subset.records():
        out.write(record + b"\n")


def _write_line_index(subset: Subset, target: Path) -> None:
    sizes = [len(_header_line(subset.file)), *(len(record) + 1 for record in subset.records())]
    target.write_text("".join(f"{offset}\n" for offset in np.cumsum(sizes)[:-1]))


FORMAT = Format(
    name="tsv",
    suffixes=(".tsv", ".tab"),
    options=("columns", "base64"),
    cut=header_cut,
    scan=scan,
    streams=True,
    batches=batches,
    parse=parse,
    by_offset=True,
    mirror=_mirror,
)
