"""JSON Lines, plain or compressed, and files that hold one JSON array.

Each object is a row. Any other value is a row with the single field `value`.
"""

import json
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa

from loaders import settings
from loaders.arrays.widen import from_python
from loaders.errors import RowError, reason
from loaders.formats.base import Chunk, Fields, File, Format, Subset, record_batch, transposed
from loaders.formats.compression import split_name
from loaders.formats.text import json_decode
from loaders.formats.text.lines import Lines, first_text, lines_in, open_utf8, peek, read_lines

_ARRAY_ROWS = 4096
_split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def scan(file: File) -> Iterator[Chunk]:
    deepest, size = settings.NESTING.value, 0
    for unit, lines in _records(file):
        rows: list[dict[str, Any]] = []
        try:
            for text in lines.texts:
                value = json_decode.checked_loads(text, deepest)
                rows.append(value if type(value) is dict else {"value": value})
        except RowError as error:
            raise RowError(f"{file.path} {unit} {lines.numbers[len(rows)]:,}: {error}") from None
        except ValueError as error:
            raise file.bad(
                f"{unit} {lines.numbers[len(rows)]:,} is not JSON ({_explain(error)})",
                "Repair it: each line must hold one whole value, in UTF-8.",
            ) from error
        names = dict.fromkeys(name for row in rows for name in row)
        settings.COLUMNS.check(len(names), f"The count of keys in {file.path}")
        values = {name: from_python(column) for name, column in transposed(rows, names).items()}
        size += int(lines.lengths.sum()) + 8 * len(rows)
        spans = None if file.layout.cached else (lines.offsets, lines.lengths)
        yield Chunk(len(rows), values, spans=spans)
    file.layout.cache_bytes = size if file.layout.cached else 0


def batches(file: File, piece: int, fields: Fields) -> Iterator[pa.RecordBatch]:
    return (record_batch(lines.texts) for _, lines in _records(file))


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


def _explain(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg} at character {error.pos + 1}"
    return reason(error)


def _records(file: File) -> Iterator[tuple[str, Lines]]:
    """The rows' texts, with the word for what their numbers count."""
    with open_utf8(file) as (stream, offset):
        if peek(stream).lstrip().startswith(b"{"):  # Most files, which are then fetched only once.
            for lines in lines_in(file, stream, offset):
                yield "line", lines.without_blanks()
            return
    if (items := _array_items(file)) is not None:
        file.layout.cached = True
        for start in range(0, len(items), _ARRAY_ROWS):
            texts = [bytes(item) for item in items[start : start + _ARRAY_ROWS]]
            lengths, numbers = np.array(list(map(len, texts))), np.arange(len(texts)) + start + 1
            yield "item", Lines(texts, np.zeros_like(lengths), lengths, numbers)
        return
    for lines in read_lines(file):
        yield "line", lines.without_blanks()


def _has_text(stream: BinaryIO) -> bool:
    return not all(map(bytes.isspace, iter(lambda: stream.read(1 << 16), b"")))


def _array_items(file: File) -> list[Any] | None:
    """The items' texts if the whole file is one array, rather than an array on each line."""
    with open_utf8(file) as (stream, _):
        head = stream.read(1 << 16).lstrip()
        if not head.startswith(b"["):
            return None
        first_line = (head + stream.readline(settings.LINE.value)).partition(b"\n")
        try:
            whole_line = json_decode.loads(first_line[0])
        except (ValueError, RowError):
            whole_line = None
        text = b"".join(first_line)
        if whole_line is not None:
            more = first_line[2].strip() or _has_text(stream)
            is_json = split_name(file.path)[1] == ".json"
            if more or not (is_json or all(type(item) is dict for item in whole_line)):
                return None
        text += stream.read()
    try:
        try:
            return msgspec.json.decode(text, type=list[msgspec.Raw])
        except ValueError:
            return [json.dumps(item).encode() for item in json.loads(text)]
    except RecursionError:
        raise settings.NESTING.refusal(f"The nesting of {file.path}") from None
    except ValueError as error:
        raise file.bad(f"starts as a JSON array but is not one ({reason(error)})") from error


def _write(subset: Subset, out: BinaryIO) -> None:
    first = next(replace(subset, rows=np.zeros(1, np.int64)).records(), b"").lstrip()
    head = first_text(subset.file)
    if head.startswith(b"[") and not head.startswith(first[: len(head)] or b"\0"):
        out.write(b"[\n" + b",\n".join(subset.records()) + b"\n]\n")
        return
    for batch in filter(len, subset.batches()):
        out.write(b"".join(record + b"\n" for record in batch[0].to_pylist()))


FORMAT = Format(
    name="jsonl",
    suffixes=(".jsonl", ".ndjson", ".json", ".jsonlines"),
    minor_suffixes=(".json",),
    guess=lambda path, head: head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")),
    scan=scan,
    streams=True,
    batches=batches,
    parse=parse,
    narrow=narrow,
    by_offset=True,
    mirror=lambda subset: subset.as_file(_write),
)
