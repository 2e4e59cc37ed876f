"""What a format module provides, and what it is given."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, Literal, Protocol, TypeAlias, runtime_checkable

import pyarrow as pa

from loaders.arrays.columns import Columns, Ints
from loaders.arrays.names import distinct
from loaders.errors import ShardcatError

Fields: TypeAlias = Collection[str] | None
"""The fields to read. None is all of them."""


@dataclass(frozen=True)
class Options:
    """How a dataset's files are cut into rows and fields, where the files do not say."""

    columns: list[str] = field(default_factory=list)
    base64: list[str] = field(default_factory=list)
    window: int | None = None
    dtype: str | None = None
    key_split: str = "first"


@dataclass
class Layout:
    """What a scan learns that reading needs. It is stored in the catalog and in manifests."""

    cached: bool = False
    """Rows cannot be reached in place, and are read from an Arrow copy in the cache."""
    cache_bytes: int = 0
    pieces: list[int] = field(default_factory=lambda: [0])
    """The first row of each part of the file that can be copied on its own."""
    extra: dict[str, Any] = field(default_factory=dict)
    """The format's own notes, as JSON values."""


@dataclass
class File:
    path: str
    options: Options
    layout: Layout = field(default_factory=Layout)
    warnings: list[str] = field(default_factory=list)
    choice: Callable[[str], bool | None] | None = None
    """During a scan: whether a field is known to be payload."""
    memo: dict[str, Any] = field(default_factory=dict)
    """What a format has worked out while reading, and need not again."""

    def bad(self, problem: str, remedy: str = "Repair or replace the file.") -> ShardcatError:
        return ShardcatError(f"{self.path} {problem}. {remedy}")


@dataclass
class Chunk:
    """Consecutive rows of a file, as a scan sees them."""

    rows: int
    values: dict[str, pa.Array]
    lengths: dict[str, pa.Array] = field(default_factory=dict)
    """Sizes in bytes of the fields that the scan has no need to load."""
    kinds: dict[str, Literal["image", "image?", "tensor"]] = field(default_factory=dict)
    """`image?` is for bytes that the scan has not seen."""
    unread: dict[str, int] = field(default_factory=dict)
    """Payload that was not fetched, and stands in `values` as nulls, with its size in bytes."""
    spans: tuple[Ints, Ints] | None = None
    """Offset and length of each row's record, if they can be read in place."""


class Format(Protocol):
    SUFFIXES: tuple[str, ...]

    def scan(self, file: File) -> Iterator[Chunk]:
        """Check the file, yield its rows in order, and fill in `file.layout`."""

    def batches(self, file: File, piece: int, fields: Fields) -> Iterator[pa.RecordBatch]:
        """The rows of one piece, all of one schema: over a map, unless the layout says cached."""


@runtime_checkable
class RecordFormat(Format, Protocol):
    """A format whose row is one run of bytes. Its batches have the single column `record`."""

    def parse(self, record: bytes, fields: Fields, file: File) -> dict[str, Any]:
        """At least the wanted fields that this record has. Bad bytes raise ValueError."""


@runtime_checkable
class MappedFormat(RecordFormat, Protocol):
    """A record format that can often parse a whole batch where it lies in memory."""

    def parse_mapped(
        self,
        starts: Ints,
        ends: Ints,
        fields: Collection[str],
        file: File,
        as_views: Collection[str],
    ) -> Columns | None:
        """What `parse` gives for the records at these addresses, or None to leave them to it.

        The bytes of the fields in `as_views` may come as views of the map.
        """


def record_batch(records: Sequence[bytes]) -> pa.RecordBatch:
    return pa.record_batch({"record": pa.array(records, pa.large_binary())})


def transposed(rows: Sequence[dict[str, Any]], fields: Fields = None) -> dict[str, list[Any]]:
    """Rows as columns, with None where a row lacks a field."""
    if fields is None:
        merged: dict[str, Any] = {}
        for row in rows:
            merged.update(row)
        fields = merged.keys()
    return {name: list(map(dict.get, rows, repeat(name))) for name in fields}


def narrowed(batch: pa.RecordBatch, fields: Fields) -> pa.RecordBatch:
    """The wanted columns that the batch has, under distinct names."""
    names = batch.schema.names
    if len(set(names)) < len(names):
        batch = batch.rename_columns(names := distinct(names))
    return batch if fields is None else batch.select([name for name in names if name in fields])


def chunk_of(batch: pa.RecordBatch) -> Chunk:
    batch = narrowed(batch, None)
    return Chunk(batch.num_rows, dict(zip(batch.schema.names, batch.columns, strict=True)))


def empty_chunk(schema: pa.Schema) -> Chunk:
    """Declares the columns, even of a file with no rows."""
    return chunk_of(
        pa.RecordBatch.from_arrays([pa.nulls(0, f.type) for f in schema], schema=schema)
    )
