"""JSON Lines, plain or compressed, and files that hold one JSON document.

Each object is a row. Any other value is a row with the single field `value`.
"""

import json
import re
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any, BinaryIO, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa

from loaders import settings
from loaders.arrays.columns import Ints
from loaders.arrays.parsed import with_null_markers
from loaders.arrays.widen import from_python
from loaders.errors import RowError, ShardcatError, reason
from loaders.formats.base import Chunk, Fields, File, Format, Subset, transposed
from loaders.formats.compression import open_stream, split_name
from loaders.formats.text import json_decode, json_document
from loaders.formats.text.json_columns import columns_like
from loaders.formats.text.lines import Lines, lines_in, not_utf8, open_utf8, peek, text_cut

_Refusals: TypeAlias = dict[int, ShardcatError]
"""Why each bad line of a block is bad."""

_WORTH_ARROW = 3 << 20  # A shorter first block is the only one.
_MARKS = "marks"
"""In a layout's `extra`: the row and offset of a line every so often, from which to read."""
_MARK_BYTES, _MARK_SHARE = 64 << 20, 128  # Further apart in a huge file, as manifests hold them.
_DOCUMENT_ROWS = 4096
_FIRST_LINES = 16
_SPARSE = 8
_LINE_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
_PADDING = b"\xef\xbb\xbf \t\r\n"
_DOCUMENT_START = re.compile(
    rb'(\[\s*\{|\{\s*\n)\s*"[^"]*"\s*:|\[\s*\n\s*(\[|(".*"|[-.\d]+),\s*\n)'
)
_split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def scan(file: File) -> Iterator[Chunk]:
    size, count, marks = 0, 0, [[0, 0]]
    for chunk, (lines, refusals) in file.decode_all(_Parser(file), _records_to_scan(file)):
        for at, refusal in refusals.items():
            file.skip(count + at, refusal)
        if file.layout.cached:
            chunk.stored = lines.as_batch
        else:
            chunk.spans = lines.offsets, lines.lengths
            if lines.origin >= marks[-1][1] + max(_MARK_BYTES, lines.origin // _MARK_SHARE):
                marks.append([count, lines.origin])
        size, count = size + int(lines.lengths.sum()) + 8 * len(lines), count + len(lines)
        yield chunk
    file.layout.cache_bytes = size if file.layout.cached else 0
    if len(marks) > 1:
        file.layout.extra[_MARKS] = marks[1:]


class _Parser:
    """Makes a chunk of a block. The first block tells what types to expect in the others."""

    def __init__(self, file: File) -> None:
        self._file, self._is_first = file, True
        self._types: dict[str, pa.DataType] = {}

    def __call__(self, block: tuple[str, Lines]) -> Iterator[tuple[Chunk, tuple[Lines, _Refusals]]]:
        unit, lines = block
        if self._types and (values := columns_like(self._types, lines)):
            yield Chunk(len(lines), values), (lines, {})
            return
        rows, refusals = self._rows(unit, lines)
        values, places = _columns(self._file, rows)
        if self._is_first and lines.lengths.sum() > _WORTH_ARROW:
            types = {name: array.type for name, array in values.items()}
            self._types = types if columns_like(types, lines) == values else {}
        self._is_first = False
        yield Chunk(len(rows), values, places=places), (lines, refusals)

    def _rows(self, unit: str, lines: Lines) -> tuple[list[dict[str, Any]], _Refusals]:
        """A bad line gives a row with no fields."""
        deepest, refusals = settings.NESTING.value, _Refusals()
        if (rows := json_decode.quick_loads(lines.texts, deepest)) is None:
            rows = []
            for at, text in enumerate(lines.texts):
                try:
                    rows.append(json_decode.checked_loads(text, deepest))
                except (RowError, ValueError) as error:
                    where = f"{unit} {lines.numbers[at]:,}"
                    refusals[at] = _refusal(self._file, where, text, error)
                    rows.append({})
        if set(map(type, rows)) != {dict}:
            rows = [row if type(row) is dict else {"value": row} for row in rows]
        return rows, refusals


def _records_to_scan(file: File) -> Iterator[tuple[str, Lines]]:
    """`_records`, once it is settled whether a shard that is one object holds its rows."""
    blocks = _records(file)
    if file.options.records or not file.is_shard or split_name(file.path)[1] in _LINE_SUFFIXES:
        return blocks
    first = list(islice(blocks, 1))
    if first and len(first[0][1]) == 1:
        first += islice(blocks, 1)
    if [len(lines) for _, lines in first] == [1] and file.memo.get("start") == b"{":
        lone = _container(first[0][1].texts[0])
        if isinstance(lone, dict) and (key := json_document.key_of_rows(file, lone)):
            file.layout.extra["records"] = key
            return _records(file)
    return chain(iter(first), blocks)


def _columns(file: File, rows: list[dict[str, Any]]) -> tuple[dict[str, pa.Array], dict[str, Ints]]:
    """A chunk's `values` and `places`. With many rare keys, nulls would outweigh the file."""
    names = dict.fromkeys(chain.from_iterable(rows))
    settings.COLUMNS.check(len(names), f"The count of keys in {file.path}")
    as_array = from_python if file.options.edition < 3 else with_null_markers
    if len(names) * len(rows) <= _SPARSE * sum(map(len, rows)):
        return {name: as_array(column) for name, column in transposed(rows, names).items()}, {}
    places: dict[str, list[int]] = {name: [] for name in names}
    for at, row in enumerate(rows):
        for name in row:
            places[name].append(at)
    values = {name: as_array([rows[at][name] for at in some]) for name, some in places.items()}
    return values, {name: np.array(some, np.int64) for name, some in places.items()}


def batches(file: File, piece: int, fields: Fields) -> Iterator[pa.RecordBatch]:
    return (lines.as_batch() for _, lines in _records(file))


def batches_with(
    file: File, rows: Ints, fields: Fields
) -> Iterator[tuple[int, pa.RecordBatch]] | None:
    """From the last mark before the rows, if the file is read in place."""
    if file.layout.cached or _MARKS not in file.layout.extra:
        return None
    marks = [mark for mark in file.layout.extra[_MARKS] if mark[0] <= rows[0]]
    row, offset = marks[-1] if marks else (0, 0)
    return _batches_from(file, row, offset, int(rows[-1]))


def _batches_from(
    file: File, row: int, offset: int, last: int
) -> Iterator[tuple[int, pa.RecordBatch]]:
    with open_utf8(file) as (stream, start):
        for lines in lines_in(file, stream, start, skip_to=offset):
            yield row, (batch := lines.without_blanks().as_batch())
            if (row := row + len(batch)) > last:
                return
    raise file.bad(f"has {row:,} rows, fewer than were indexed", "Run `catalog build` again.")


def parse(record: bytes, fields: Fields, file: File) -> dict[str, Any]:
    value = json_decode.loads(record)
    return value if type(value) is dict else {"value": value}


def narrow(records: list[bytes], fields: Collection[str]) -> list[bytes]:
    """The values keep their text. What only Python's reader takes, or none does, stays as it is."""

    def narrowed(record: bytes) -> bytes:
        try:
            values = _split_object(record)
        except (ValueError, RecursionError):
            return record
        return msgspec.json.encode({name: values[name] for name in fields if name in values})

    return list(map(narrowed, records))


def _refusal(file: File, where: str, text: bytes, error: Exception) -> ShardcatError:
    if isinstance(error, RowError):
        return RowError(f"{file.path} {where}: {error}")
    if isinstance(error, UnicodeError):
        return not_utf8(file, where)
    why = reason(error)
    if isinstance(error, json.JSONDecodeError):
        start = text[:40].decode(errors="replace")
        why = f"{error.msg.removesuffix(' at')} at character {error.pos + 1} of {start!r}"
    return file.bad(
        f"{where} is not JSON ({why})",
        "Repair it: each line must hold one whole value, with no comment or trailing comma.",
    )


def _records(file: File) -> Iterator[tuple[str, Lines]]:
    """The rows' texts, with the word for what their numbers count."""
    if not json_document.rows_key(file):
        with open_utf8(file) as (stream, offset):
            if (blocks := _as_lines(file, stream, offset)) is not None:
                yield from (("line", lines) for lines in blocks)
                return
    file.layout.cached = True
    items = json_document.rows_in(file)
    for start in range(0, len(items), _DOCUMENT_ROWS):
        texts = [bytes(item) for item in items[start : start + _DOCUMENT_ROWS]]
        lengths, numbers = np.array(list(map(len, texts))), np.arange(len(texts)) + start + 1
        yield "item", Lines(texts, np.zeros_like(lengths), lengths, numbers)


def _as_lines(file: File, stream: BinaryIO, offset: int) -> Iterator[Lines] | None:
    """The file's lines, or None if it is a document."""
    is_array = peek(stream).lstrip().startswith(b"[")
    blocks = (lines.without_blanks() for lines in lines_in(file, stream, offset))
    blocks = (lines for lines in blocks if len(lines))
    try:
        first = list(islice(blocks, 1))
    except RowError as error:
        if is_array:  # The limit on a line is meant for a row, and this line holds many.
            return None
        raise RowError(f"{error} If it holds the rows under one key, pass --records.") from None
    if first and len(first[0]) == 1:
        first += islice(blocks, 1)
    head = [text for lines in first for text in lines.texts[:_FIRST_LINES]]
    return None if head and _is_document(file, head) else chain(first, blocks)


def _is_document(file: File, head: list[bytes]) -> bool:
    """By its first lines. A damaged line among whole ones does not make a document."""
    file.memo["start"] = start = head[0].lstrip()[:1]
    if start not in (b"{", b"["):
        return False
    if len(head) == 1:
        if start == b"{":
            return False
        if split_name(file.path)[1] == ".json" or (items := _container(head[0])) is None:
            return True
        return all(type(item) is dict for item in items)
    is_next_object = head[1].startswith(b"{") and not head[0].rstrip().endswith(b"[")
    is_prose = start == b"[" and re.match(
        rb'\s*\[[^\s{\["\]][^,]*\] *\w', head[0]
    )  # "[INFO] start"
    if _container(head[0]) is not None or is_prose or (start == b"{" and is_next_object):
        return False
    # In a document, only the last member of an array can be whole, and a bracket follows it.
    following = zip(head[1:], [*head[2:], b""], strict=True)
    return not any(
        text.startswith(start)
        and not after.lstrip().startswith((b"]", b"}", b","))
        and _container(text) is not None
        for text, after in following
    )


def _container(text: bytes) -> dict[str, Any] | list[Any] | None:
    """The object or array that the text is, in any encoding that extends ASCII."""
    try:
        value = json_decode.loads(text.decode(errors="replace").encode())
    except (ValueError, RowError):
        return None
    return value if isinstance(value, dict | list) else None


def guess(file: File, head: bytes) -> bool:
    """Prose may start with a bracket too, so most of the first lines must be whole JSON."""
    if not (head := head.lstrip(_PADDING)).startswith((b"{", b"[")):
        return False
    if _DOCUMENT_START.match(head):
        return True
    with open_stream(file.path, file.lookup) as stream:
        raw = islice(iter(partial(stream.readline, settings.LINE.value), b""), _FIRST_LINES)
        texts = [text for line in raw for text in line.strip(_PADDING).splitlines()]
    whole = sum(_container(text) is not None for text in texts[:_FIRST_LINES])
    are_objects = whole > 0 and all(text.startswith(b'{"') for text in texts)
    return are_objects or 2 * whole > len(texts[:_FIRST_LINES])


def _write(subset: Subset, out: BinaryIO) -> None:
    if next(_records(subset.file), ("item",))[0] == "item":
        out.write(json_document.with_chosen_rows(subset))
        return
    for batch in filter(len, subset.batches()):
        out.write(b"".join(record + b"\n" for record in batch[0].to_pylist()))


FORMAT = Format(
    name="jsonl",
    suffixes=(*_LINE_SUFFIXES, ".json"),
    minor_suffixes=(".json",),
    guess=guess,
    options=("encoding", "records"),
    cut=lambda options: text_cut(options, f"records {options.records}" if options.records else ""),
    scan=scan,
    scans_in_parts=True,
    streams=True,
    batches=batches,
    batches_with=batches_with,
    parse=parse,
    narrow=narrow,
    by_offset=True,
    mirror=lambda subset: subset.as_file(_write),
)
