"""Scan one file into its index: the values of small fields, and the lengths of the rest."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from catalog.build.in_threads import InThreads
from catalog.build.measures import Measures
from catalog.db import types
from loaders import formats, settings
from loaders.arrays.columns import Ints
from loaders.arrays.json_text import JSON
from loaders.arrays.names import row_name
from loaders.arrays.widen import (
    TEXT,
    conform,
    is_scalar,
    widened,
)
from loaders.formats.base import Chunk, File
from loaders.storage import reading

_PLAIN = TEXT, pa.int64(), pa.float64(), pa.bool_()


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


def index_file(
    file: File,
    format_name: str,
    choice: Callable[[str], bool | None],
    threads: int = 1,
    keep: Callable[[Chunk], None] | None = None,
) -> FileIndex:
    """`choice` says whether a field is payload, or None to decide by its first values.

    `keep` is shown each chunk.
    """
    fields: dict[str, _Field] = {}
    spans, rows, file.choice = [], 0, choice
    format, has_markers = formats.get(format_name), file.options.edition >= 3

    def choices() -> dict[str, bool | None]:
        return {name: found.payload for name, found in fields.copy().items()}

    if threads > 1:
        file.decode_all = InThreads(threads, choices, keeps=keep is not None)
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
            if keep:
                keep(chunk)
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
        self._name, self.payload, self._has_markers = name, payload, has_markers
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
        if isinstance(array, Measures):
            return self._add_payload(array)
        if self._name in chunk.unread:
            self._need_payload(file)
        measures = Measures(array, chunk.unread.get(self._name, 0))
        values = None if self.payload else _indexable(array)
        if self.payload is None:
            self._note_images(measures)
            self._decide(array, values)
        if self.payload:
            return self._add_payload(measures)
        self._bytes += measures.size
        self._note_images(measures)
        if array.type != JSON and values is not array:
            measures = Measures(array := conform(array, TEXT) if values is None else values)
        self._note_type(array.type, measures)
        self._pieces.append(array)

    def _add_payload(self, measures: Measures) -> None:
        self._bytes += measures.size
        self._note_images(measures)
        self._note_type(measures.type, measures)
        self._pieces.append(measures.lengths)

    def _note_images(self, measures: Measures) -> None:
        if self._kind is None and measures.are_images is not None:
            self._kind = "image" if measures.are_images else ""

    def _need_payload(self, file: File) -> None:
        if self.payload is False:
            raise file.bad(
                f"holds {self._name!r} as a whole file per row",
                "Do not --index it. If another shard has that column as paths, drop the dataset, "
                "and build that shard alone with --files.",
            )
        if self.payload is None:  # Those so far were blank.
            self._pieces = list(map(types.lengths, self._pieces))
        self.payload = True

    def _decide(self, array: pa.Array, values: pa.Array | None) -> None:
        if values is not None and types.is_blank(values):
            return
        self.payload = (
            values is None
            or self._kind == "image"
            or (self._kind == "tensor" and pa.types.is_nested(array.type))
            or types.is_large(values, row_name(self._name, ()))
        )
        if self.payload:
            self._pieces = list(map(types.lengths, self._pieces))

    def _note_type(self, kind: pa.DataType, measures: Measures) -> None:
        if self._has_markers and self._type != TEXT and measures.are_markers:
            self._met_markers = True
            return
        self._big = self._big or (
            (self._kind != "tensor" or not self.payload) and measures.has_big_integers
        )
        self._type = widened(self._type, kind, self._big)

    def finish(self, rows: int) -> FieldIndex:
        only_markers = self._met_markers and pa.types.is_null(self._type)
        if self._met_markers and not is_scalar(self._type):
            self._type = TEXT
        kind = pa.int64() if self.payload else self._type
        # The copy also lets go of the file's map, and of the payload beside these values.
        held = pa.concat_arrays([conform(piece, kind) for piece in self._pieces])
        places = None
        if len(held) < rows:
            some = (np.arange(p.start, p.stop) if isinstance(p, range) else p for p in self._places)
            places = np.concatenate(list(some))
        facts = self.payload, self._kind or "", self._type, self._big, self._bytes
        return FieldIndex(rows, held, places, *facts, only_markers)


def _indexable(array: pa.Array) -> pa.Array | None:
    """A cast takes its time even where it changes nothing."""
    return array if array.type in _PLAIN else types.indexable(array)
