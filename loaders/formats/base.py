"""What a format declares, and what it is given."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import chain, repeat
from pathlib import Path
from typing import Any, BinaryIO, Literal, Protocol, TypeAlias, TypeVar

import pyarrow as pa

from loaders.arrays.address import Ranges
from loaders.arrays.codes import ranks_among_equals
from loaders.arrays.columns import Found, Ints
from loaders.arrays.names import distinct
from loaders.arrays.subset import taken_as_is
from loaders.errors import ShardcatError
from loaders.formats import compression
from loaders.storage import LIVE, Lookup, Stamp

Task = TypeVar("Task")
Notes = TypeVar("Notes")
Fields: TypeAlias = Collection[str] | None
"""The fields to read. None is all of them."""
Outputs: TypeAlias = dict[str, Callable[[Path], object]]
"""Files to export: each one's name, and the function that writes it to a path."""

EDITION = 3
"""That of new datasets."""
_MOST_ROWS = 2**32 - 1  # A sample id has 32 bits for the row.


@dataclass(frozen=True)
class Options:
    """How a dataset's files are cut into rows and fields, where the files do not say."""

    columns: list[str] = field(default_factory=list)
    base64: list[str] = field(default_factory=list)
    window: int | None = None
    dtype: str | None = None
    key_split: str = "first"
    encoding: str | None = None
    """Of text files, by the name that `codecs.lookup` gives. None is UTF-8."""
    records: str | None = None
    """The key of a JSON file's top object that holds its rows, or '.' for that object's values."""
    edition: int = 2
    """The catalog version that first built the dataset. It keeps the rows and types of then."""
    header: int | None = None
    """The line at which a table's header ends."""
    totals: str | None = None
    """`keep` or `drop`, for a table's last line if it may be totals."""
    decimal: str | None = None
    text: list[str] = field(default_factory=list)
    """A table's columns that stay as they are written."""
    span: str | None = None
    """`START,DURATION`, which are columns of seconds, or `none`. It applies to every format."""
    types: dict[str, dict[str, str]] = field(default_factory=dict)
    """Only during a scan, by part and field: the types of the dataset's other tables."""

    def of_part(self, part: str) -> "Options":
        """For a scan of the shard's own file, which is the part '', or of a sidecar."""
        return Options(edition=self.edition, types={"": self.types.get(part, {})}) if part else self

    def __repr__(self) -> str:
        """Stored digests hold it, so the fields from `edition` on show only where they are set."""
        unset, values = asdict(Options()), asdict(self)
        first = list(values)[: list(values).index("edition")]
        shown = (f"{n}={v!r}" for n, v in values.items() if n in first or v != unset[n])
        return f"Options({', '.join(shown)})"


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


def _in_turn(
    decode: "Decode[Task, Notes]", parts: Iterable[Task]
) -> Iterator[tuple["Chunk", Notes]]:
    return chain.from_iterable(map(decode, parts))


@dataclass
class File:
    path: str
    options: Options
    layout: Layout = field(default_factory=Layout)
    warnings: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    """For the build's summary: what was rightly left out, or is unusual and read correctly."""
    choice: Callable[[str], bool | None] | None = None
    """During a scan: whether a field is known to be payload."""
    memo: dict[str, Any] = field(default_factory=dict)
    """What a format has worked out while reading, and need not again."""
    is_shard: bool = False
    """During a scan: whether it is a shard's own file."""
    has_given_format: bool = False
    """During a scan: whether the user named its format."""
    has_given_key_split: bool = False
    """During a scan: whether the user said which dot ends a key."""
    skipped: dict[int, str] | None = None
    """During a scan with --skip-bad-rows: why each bad row is left out."""
    decode_all: "DecodeAll" = field(default=_in_turn, compare=False, repr=False)
    """For a scan. A build replaces it for a file that is large enough to share among workers."""
    lookup: Lookup = field(default=LIVE, compare=False, repr=False)
    """Pass it to `storage` for this file and those beside it, to read the checked versions."""

    @cached_property
    def bad_rows(self) -> frozenset[int]:
        """After the scan: the rows that it left out. They keep their numbers."""
        return frozenset(self.layout.extra.get("bad_rows", ()))

    def companions(self, paths: Sequence[str]) -> dict[str, Stamp]:
        """Those of its format's `companions` that were there at the scan, and what each was."""
        stamps = self.layout.extra.get("companions", ())
        places = self.layout.extra.get("companions_at", range(len(stamps)))
        return {paths[at]: Stamp(*stamp) for at, stamp in zip(places, stamps, strict=True)}

    def skip(self, row: int, error: ShardcatError) -> None:
        """Raise the error, unless this row is to be left out.

        If it returns, `scan` and `batches` must still give a row in that place. Nobody reads it.
        """
        if self.skipped is not None:
            self.skipped.setdefault(row, str(error))
        elif row not in self.bad_rows:
            is_scan = self.choice is not None and self.is_shard
            hint = " To go on without such rows, pass --skip-bad-rows." if is_scan else ""
            raise type(error)(f"{error}{hint}") from error.__cause__

    def lacks(self, problem: str) -> None:
        """Refuse a file that has lost rows or parts of them, unless bad rows may be left out."""
        if self.skipped is not None:
            self.warnings.append(f"Skipped: {problem}")
        elif self.is_shard:
            raise ShardcatError(f"{problem} To go on without them, pass --skip-bad-rows.")

    def check_rows(self, rows: int) -> None:
        """A format that knows the count beforehand asks then, since an index of them is large."""
        if rows > _MOST_ROWS:
            raise self.bad(
                f"has {rows:,} rows or more, which is past the limit of {_MOST_ROWS:,} for a shard",
                "Split it, or pass a larger --window." if self.options.window else "Split it.",
            )

    def bad(self, problem: str, remedy: str = "Repair or replace the file.") -> ShardcatError:
        return ShardcatError(f"{self.path} {problem}. {remedy}")


MEAN_BINARY_BYTES = 64
"""Binary values that are longer on average are payload."""


@dataclass
class Chunk:
    """Consecutive rows of a file, as a scan sees them."""

    rows: int
    values: dict[str, pa.Array]
    lengths: dict[str, pa.Array] = field(default_factory=dict)
    """Sizes in bytes of the fields that the scan has no need to load."""
    kinds: dict[str, Literal["image", "image?", "audio", "video", "tensor"]] = field(
        default_factory=dict
    )
    """`image?` is for bytes that the scan has not seen."""
    unread: dict[str, int] = field(default_factory=dict)
    """Payload that was not fetched, and stands in `values` as nulls, with its size in bytes."""
    spans: tuple[Ints, Ints] | None = None
    """Offset and length of each row's record, if they can be read in place."""
    places: dict[str, Ints] = field(default_factory=dict)
    """For fields that few rows have: which rows. `values` then has only theirs."""
    stored: Callable[[], pa.RecordBatch] | None = None
    """Gives these rows as `batches` would, so that a build can leave them in the cache."""


Decode: TypeAlias = Callable[[Task], Iterable[tuple[Chunk, Notes]]]
"""Gives the chunks of a part of a file, each with whatever the scan must know of it."""


class DecodeAll(Protocol):
    def __call__(
        self, decode: Decode[Task, Notes], parts: Iterable[Task]
    ) -> Iterator[tuple[Chunk, Notes]]:
        """What `decode` gives for one part after another. After the first chunk, threads may help.

        A scan must not look at the `values` of these chunks, since payload may have been taken out.
        """


@dataclass(frozen=True)
class Subset:
    """Some rows of a file, to be written as `name` in the file's own format."""

    file: File
    name: str
    rows: Ints
    """Sorted. They may repeat."""
    read_all: Callable[[], Iterator[pa.RecordBatch]]

    def batches(self) -> Iterator[pa.RecordBatch]:
        start = 0
        for batch in self.read_all():
            first, end = self.rows.searchsorted([start, start + batch.num_rows])
            yield taken_as_is(batch, self.rows[first:end] - start)
            start += batch.num_rows

    def records(self) -> Iterator[bytes]:
        for batch in filter(len, self.batches()):
            yield from batch[0].to_pylist()

    def copy_numbers(self) -> list[int]:
        """0 for a row's first appearance, 1 for its first repeat, and so on."""
        return list(ranks_among_equals(self.rows).tolist())

    def as_file(
        self, write: Callable[["Subset", BinaryIO], None], by_name: bool = False
    ) -> Outputs:
        """The file that `write` fills, compressed as this one is: by its content, or `by_name`."""

        def save(target: Path) -> None:
            path = self.file.path
            is_plain = by_name and not compression.is_named(path)
            codec = None if is_plain else compression.codec_of(path, self.file.lookup)
            with target.open("wb") as file, codec.write(file) if codec else file as out:
                write(self, out)

        return {self.name: save}


@dataclass(frozen=True)
class Members:
    """The files of a shard that is a folder. All paths are from that folder."""

    names: tuple[str, ...]
    """In order."""
    label: str | None = ""
    """Their class, or None if the folder is no class."""
    attached: Mapping[str, tuple[str, Mapping[str, str]]] = field(default_factory=dict)
    """For each further column: its reader, and by a file's name, the file that goes with it."""
    values: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The columns that tables give, with a value for each of `names`."""

    @property
    def paths(self) -> list[str]:
        return [*self.names, *(p for _, files in self.attached.values() for p in files.values())]


@dataclass(frozen=True)
class Folder:
    """What a format adds if its shard is a folder, with a file for each row."""

    stat: Callable[[str, str, Members, Lookup], Stamp]
    """`storage.stat`, given the folder and its path from the root."""
    survey: Callable[[str, str, Members, Lookup], tuple[Stamp, dict[str, Any]]]
    """The same for `storage.stamp`. It gives the layout's `extra` too."""
    member: Callable[[File, int], str]
    """The path of a row's file."""
    has_labels: bool = False
    """Each folder is a class, which its rows have as `label`."""


@dataclass(frozen=True, kw_only=True)
class Format:
    """All that the rest of Shardcat knows about a file format."""

    name: str
    """It is stored in catalogs and manifests."""
    suffixes: tuple[str, ...]
    minor_suffixes: tuple[str, ...] = ()
    """Those that more often describe a dataset than hold it. They count where nothing else does."""
    is_last_resort: bool = False
    """Its files count only in a folder that has none of any other format."""
    claims: Callable[[File], bool] | None = None
    """Whether an index beside a file makes it this format's, whatever its name and content say."""
    companions: Callable[[str], list[str]] = lambda path: []
    """The other files that a shard's rows depend on, such as that index. They are never shards."""
    tokens: str | None = None
    """The column that `tokens` counts, unless the user names another."""
    magic: bytes = b""
    """A regular expression for the first bytes of a file. A match outweighs the file's name."""
    guess: Callable[[File, bytes], bool] | None = None
    """Whether a file and its first bytes suggest the format, where no name or magic tells."""
    is_raw: bool = False
    """A file may start with any bytes, so its name outweighs every magic."""
    options: tuple[str, ...] = ()
    """The fields of `Options` that it reads."""
    cut: Callable[[Options], str] = lambda options: ""
    """How these options cut a file into rows, or '' for the file's own rows. Identities hold it."""

    scan: Callable[[File], Iterator[Chunk]]
    """Check the file, yield its rows in order, and fill in `file.layout`."""
    batches: Callable[[File, int, Fields], Iterator[pa.RecordBatch]]
    """The rows of one piece, all of one schema: over a map, unless the layout says cached."""
    batches_with: (
        Callable[[File, Ints, Fields], Iterator[tuple[int, pa.RecordBatch]] | None] | None
    ) = None
    """Batches with these sorted rows, and their starts. None if all the piece must be decoded."""
    scans_in_parts: bool = False
    """`scan` goes through `file.decode_all`."""
    streams: bool = False
    """`batches` needs no whole copy of a remote or compressed file in the scratch folder."""
    parse: Callable[[bytes, Fields, File], dict[str, Any]] | None = None
    """If a row is one run of bytes, in the single column `record`: at least its wanted fields.

    Bad bytes raise ValueError.
    """
    has_contents: bool = False
    """`parse` may give a `Content` in place of a file's bytes or text."""
    narrow: Callable[[list[bytes], Collection[str]], list[bytes]] | None = None
    """Records that parse to the same values of these fields, and are rid of the others."""
    by_offset: bool = False
    """Records lie in the file where the scan's `spans` say, unless the layout says cached."""
    parse_mapped: (
        Callable[[Ranges, Collection[str], File, Collection[str]], Mapping[str, Found] | None]
        | None
    ) = None
    """`parse` for a whole batch where it lies, or None to leave the batch to `parse`.

    The bytes of the fields in the last argument may come as views of the map.
    """
    variant: Callable[[File], Hashable] | None = None
    """What parsing depends on, if files may differ in it. `parse_mapped` never gets a mixture."""
    folder: Folder | None = None
    mirror: Callable[[Subset], Outputs]
    mirror_index: Callable[[list[Subset]], Outputs] | None = None
    """The files of a mirror that describe all its shards of this format together."""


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
