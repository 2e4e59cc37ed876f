"""Scan one file into its index: the values of small fields, and the lengths of the rest."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from catalog.db import types
from loaders import formats, settings
from loaders.arrays.columns import Ints, is_list
from loaders.arrays.json_text import JSON, parsed
from loaders.arrays.names import row_name
from loaders.arrays.widen import (
    MARKERS,
    TEXT,
    conform,
    has_big_integers,
    is_scalar,
    widened,
    without_markers,
)
from loaders.formats.base import Chunk, File
from loaders.media.sniff import are_images, may_be_image
from loaders.storage import reading

_LONGEST_MARKER = max(map(len, MARKERS))
_PLAIN = TEXT, pa.int64(), pa.float64(), pa.bool_()
_FEW_ROWS = 128


@dataclass
class FieldIndex:
    rows: int
    held: pa.Array
    """The values, or their lengths if the field is payload."""
    places: Ints | None
    """The rows that they belong to, if few rows have the field."""
    payload: bool | None
    kind: str
    type: pa.DataType
    big: bool
    bytes: int
    """0 if it is null in every row."""
    only_markers: bool = False
    """It is text such as `n/a`, which is null if other files have numbers."""

    @property
    def values(self) -> pa.Array:
        return self.between(0, self.rows)

    def between(self, start: int, end: int) -> pa.Array:
        """A value for each of these rows."""
        if self.places is None:
            return self.held if end - start == self.rows else self.held[start:end]
        first, last = self.places.searchsorted([start, end])
        indices = np.full(end - start, -1)
        indices[self.places[first:last] - start] = np.arange(first, last)
        return self.held.take(pa.array(indices, mask=indices < 0))


@dataclass
class FileIndex:
    rows: int
    fields: dict[str, FieldIndex] = field(default_factory=dict)
    spans: tuple[Ints, Ints] | None = None


def index_file(file: File, format_name: str, choice: Callable[[str], bool | None]) -> FileIndex:
    """`choice` says whether a field is payload, or None to decide by its first values."""
    fields: dict[str, _Field] = {}
    spans, rows, file.choice = [], 0, choice
    format, has_markers = formats.get(format_name), file.options.edition >= 3
    with reading(file.path, format_name):
        for chunk in format.scan(file):
            file.check_rows(rows + chunk.rows)
            for name in (*chunk.values, *chunk.lengths):
                if name not in fields:
                    _check_name(file, name)
                    fields[name] = _Field(name, choice(name), has_markers)
                    settings.COLUMNS.check(len(fields), f"The count of columns in {file.path}")
                fields[name].add(rows, chunk, file)
            spans += [chunk.spans] if chunk.spans else []
            rows += chunk.rows
    index = FileIndex(rows, {name: found.finish(rows) for name, found in fields.items()})
    for found in index.fields.values() if has_markers and format_name == "jsonl" else ():
        if pa.types.is_floating(found.held.type):  # Python writes NaN for a missing number.
            found.held = pc.if_else(pc.is_nan(found.held), None, found.held)
    if spans and not file.layout.cached:
        offsets, lengths = zip(*spans, strict=True)
        index.spans = np.concatenate(offsets), np.concatenate(lengths)
    return index


def _check_name(file: File, name: str) -> None:
    try:
        name.encode()
    except UnicodeError:
        raise file.bad(f"has a column named {name!a}, which is not UTF-8", "Rename it.") from None


class _Field:
    def __init__(self, name: str, payload: bool | None, has_markers: bool) -> None:
        self._name, self._payload, self._has_markers = name, payload, has_markers
        self._met_markers = False
        self._pieces: list[pa.Array] = []
        self._places: list[range | Ints] = []
        self._kind: str | None = None
        self._type, self._big, self._bytes = pa.null(), False, 0

    def add(self, start: int, chunk: Chunk, file: File) -> None:
        self._kind = chunk.kinds.get(self._name, self._kind)
        places = chunk.places.get(self._name)
        self._places.append(range(start, start + chunk.rows) if places is None else start + places)
        if self._name in chunk.lengths:
            self._need_payload(file)
            self._pieces.append(chunk.lengths[self._name])
            return
        array = chunk.values[self._name]
        if self._name in chunk.unread:
            self._need_payload(file)
        self._bytes += chunk.unread.get(self._name) or _size(array)
        if self._kind is None and may_be_image(array.type):
            images = are_images(_first_values(array))
            self._kind = None if images is None else "image" if images else ""
        values = None if self._payload else _indexable(array)
        if self._payload is None:
            self._decide(array, values)
        if array.type == JSON:
            self._note_type(JSON, array)
            self._pieces.append(_json_lengths(array) if self._payload else array)
            return
        if self._payload:
            self._note_type(types.index_type(array.type) or TEXT, array)
            self._pieces.append(types.lengths(array))
            return
        if values is None:
            values = conform(array, TEXT)
        self._note_type(values.type, values)
        self._pieces.append(values)

    def _need_payload(self, file: File) -> None:
        if self._payload is False:
            raise file.bad(
                f"holds {self._name!r} as a whole file per row",
                "Do not --index it. If another shard has that column as paths, drop the dataset, "
                "and build that shard alone with --files.",
            )
        if self._payload is None:  # Those so far were blank.
            self._pieces = list(map(types.lengths, self._pieces))
        self._payload = True

    def _decide(self, array: pa.Array, values: pa.Array | None) -> None:
        if values is not None and types.is_blank(values):
            return
        self._payload = (
            values is None
            or self._kind == "image"
            or (self._kind == "tensor" and pa.types.is_nested(array.type))
            or types.is_large(values, row_name(self._name, ()))
        )
        if self._payload:
            self._pieces = list(map(types.lengths, self._pieces))

    def _note_type(self, kind: pa.DataType, array: pa.Array) -> None:
        if self._has_markers and array.type == TEXT != self._type and _are_markers(array):
            self._met_markers = True
            return
        self._big = self._big or (
            (self._kind != "tensor" or not self._payload) and _has_big_integers(array)
        )
        self._type = widened(self._type, kind, self._big)

    def finish(self, rows: int) -> FieldIndex:
        only_markers = self._met_markers and pa.types.is_null(self._type)
        if self._met_markers and not is_scalar(self._type):
            self._type = TEXT
        kind = pa.int64() if self._payload else self._type
        # The copy also lets go of the file's map, and of the payload beside these values.
        held = pa.concat_arrays([conform(piece, kind) for piece in self._pieces])
        places = None
        if len(held) < rows:
            some = (np.arange(p.start, p.stop) if isinstance(p, range) else p for p in self._places)
            places = np.concatenate(list(some))
        facts = self._payload, self._kind or "", self._type, self._big, self._bytes
        return FieldIndex(rows, held, places, *facts, only_markers)


def _indexable(array: pa.Array) -> pa.Array | None:
    """A cast takes its time even where it changes nothing."""
    return array if array.type in _PLAIN else types.indexable(array)


def _has_big_integers(array: pa.Array) -> bool:
    """Python gets through a few values before Arrow has started."""
    if len(array) > _FEW_ROWS or array.type != pa.int64():
        return has_big_integers(array)
    return any(abs(value) > 2**53 for value in array.to_pylist() if value)


def _are_markers(texts: pa.Array) -> bool:
    if len(texts) and (texts[0].as_py() or "") not in MARKERS:
        return False
    are_short = (pc.max(pc.binary_length(texts)).as_py() or 0) <= _LONGEST_MARKER
    return are_short and without_markers(texts).null_count == len(texts)


def _json_lengths(array: pa.Array) -> pa.Array:
    """A list has as many items as it would in a plain type. Anything else counts its text."""
    pairs = zip(array.storage.to_pylist(), types.lengths(array).to_pylist(), strict=True)
    counts = [len(parsed(text)) if text and text[0] == "[" else size for text, size in pairs]
    return pa.array(counts, pa.int64())


def _first_values(array: pa.Array) -> list[Any]:
    """A few that are neither null nor empty. Not every layout can be filtered."""
    filled = array.is_valid()
    if is_list(array.type):
        filled = pc.greater(pc.list_value_length(array), 0)
    return [array[at].as_py() for at in pc.indices_nonzero(filled)[:8].to_pylist()]


def _size(array: pa.Array) -> int:
    if array.null_count == len(array):
        return 0
    try:
        return int(array.nbytes)
    except pa.ArrowException:  # Not every layout can say how much of its buffers it uses.
        return int(array.get_total_buffer_size())
