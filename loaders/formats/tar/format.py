"""WebDataset tar: the members that share a key are one row.

A row's fields are `key`, each member by its extension, and `json/<name>` for each key of its
`json` member. A reader may also ask for `one_of` several members. Archives whose rows are not each
one run of plain members go through the cache.
"""

import mmap
import posixpath
import re
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import pyarrow as pa

from loaders.arrays.address import Ranges
from loaders.arrays.columns import Columns
from loaders.arrays.names import JSON_FIELD
from loaders.arrays.widen import from_python
from loaders.errors import UsageError, listed
from loaders.formats import compression
from loaders.formats.base import (
    Chunk,
    Fields,
    File,
    Format,
    Subset,
    record_batch,
    transposed,
)
from loaders.formats.tar import dotted_keys, fast_rows, fast_scan, members, one_of, walk
from loaders.formats.tar.walk import Member
from loaders.media.sniff import medium_of

_Sample: TypeAlias = dict[str, Member]
_CHUNK_ROWS = 4096
_BATCH_BYTES = 16 << 20
_READ_BYTES = 256 << 10  # Up to here, a copy costs less than a map and its page faults.
_NOTES = re.compile(fast_scan.NOTES, re.IGNORECASE)


def scan(file: File) -> Iterator[Chunk]:
    data = _map(file)
    table = fast_scan.regular_samples(data, file.options.key_split == "last")
    keys, samples = ([], []) if table else _samples(file, data)
    file.layout.cached |= compression.is_compressed(file.path, file.lookup)
    file.layout.cache_bytes = len(data) if file.layout.cached else 0
    alike = {tuple(table.extensions): len(table.keys)} if table else None
    dotted_keys.check(file, rows := alike or dotted_keys.by_extensions(samples))
    if any("/" in key.removeprefix("./") for key in keys):
        _refuse_folder(file, rows)
    for start in range(0, len(table.keys if table else keys), _CHUNK_ROWS):
        part = slice(start, start + _CHUNK_ROWS)
        if table:
            yield _regular_chunk(file, data, table, part)
        else:
            yield _walked_chunk(file, data, keys[part], samples[part], start)


def batches(file: File, piece: int, fields: Fields) -> Iterator[pa.RecordBatch]:
    data = _map(file)
    records, size = [], 0
    for key, sample in zip(*_samples(file, data), strict=True):
        named = ((f"{key}.{ext}", walk.content(data, item)) for ext, item in sample.items())
        records.append(b"".join(walk.pack(name, body) for name, body in named))
        size += len(records[-1])
        if size >= _BATCH_BYTES:
            yield record_batch(records)
            records, size = [], 0
    yield record_batch(records)


def parse(record: bytes, fields: Fields, file: File) -> dict[str, Any]:
    row: dict[str, Any] = {}
    last = file.options.key_split == "last"
    united, fields = ({}, None) if fields is None else one_of.resolved(frozenset(fields))
    for member in walk.walk(record)[0]:
        key, extension = members.split(member.name, last)
        if not extension or not member.is_regular or row.setdefault("key", key) != key:
            continue
        if members.is_wanted(extension, fields):
            body = record[member.offset : member.offset + member.size]
            members.put(row, extension, body, file.options.encoding)
    for name, extensions in united.items():
        row[name] = next((row[extension] for extension in extensions if extension in row), None)
    return row


def parse_mapped(
    records: Ranges, fields: Collection[str], file: File, as_views: Collection[str]
) -> Columns | None:
    inner = [name for name in fields if name.startswith(JSON_FIELD)]
    united, plain = one_of.resolved(frozenset(fields))
    wanted = {*fields, *(["json"] if inner else [])} - {"key", *inner, *united}
    found = fast_rows.find(records, wanted | (plain - {*fields}), file.options.key_split == "last")
    if found is None:
        return None
    columns: dict[str, Any] = {"key": found.keys()} if "key" in fields else {}
    for extension in wanted & found.bodies.keys():
        bodies = found.bodies[extension]
        if extension in as_views:
            columns[extension] = bodies.views()
        elif decode := members.decoder(extension, file.options.encoding):
            columns[extension] = list(map(decode, bodies.copy()))
        else:
            columns[extension] = bodies.copy()
    for name, extensions in united.items():
        if first := next((each for each in extensions if each in found.bodies), None):
            if first in columns and (first in as_views) == (name in as_views):
                columns[name] = columns[first]  # The same objects, so that they are decoded once.
            else:
                bodies = found.bodies[first]
                columns[name] = bodies.views() if name in as_views else bodies.copy()
    objects = [value if type(value) is dict else {} for value in columns.get("json", ())]
    for name in inner if objects else ():
        key = name.removeprefix(JSON_FIELD)
        columns[name] = [value.get(key) for value in objects]
    return columns


def _refuse_folder(file: File, rows: Collection[tuple[str, ...]]) -> None:
    """A tar of a folder has its pictures or sounds in some rows, and their labels in others."""
    media = [[bool(medium_of(f"_.{extension}")) for extension in row] for row in rows]
    are_apart = any(map(all, media)) and not all(map(any, media))
    if are_apart and file.is_shard and file.options.edition >= 3 and not file.has_given_format:
        raise UsageError(
            f"{file.path} seems to be a packed folder, whose labels and media would be rows of "
            "their own. Unpack it, and build that folder. For a row a key, pass --format tar."
        )


def _map(file: File) -> Any:
    """The archive as an object whose slices are bytes."""
    with compression.open_content(file.path, file.lookup) as content:
        if not (size := content.seek(0, 2)):
            raise file.bad("is empty, with no end-of-archive mark", "Fetch or write it again.")
        if size <= _READ_BYTES:
            content.seek(0)
            return content.read()
        return mmap.mmap(content.fileno(), 0, access=mmap.ACCESS_READ)


def _samples(file: File, data: Any) -> tuple[list[str], list[_Sample]]:
    try:
        listing = walk.list_archive(data)
    except ValueError as error:
        raise file.bad(f"is not a whole tar: {error}", "Fetch or write it again.") from error
    by_name: dict[str, Member] = {}
    keys: list[str] = []
    samples: list[_Sample] = []
    by_key: dict[str, _Sample] = {}
    dangling, unnamed, repeated = [], [], []
    last = file.options.key_split == "last"
    for member in listing:
        key, extension = members.split(member.name, last)
        if not extension:
            if member.is_regular and "." not in posixpath.basename(key):
                unnamed += [] if _NOTES.search(key) else [key]
            continue
        if not member.is_regular:
            by_name = by_name or {posixpath.normpath(item.name): item for item in listing}
            target = walk.resolve(member, by_name)
            if target is None or not (target.is_regular or target.is_sparse):
                dangling.append(member.name)
                continue
            member, file.layout.cached = target, True
        sample = by_key.get(key)
        if sample is None or extension in sample:
            repeated += [] if sample is None else [key]
            sample = by_key[key] = {}
            keys.append(key)
            samples.append(sample)
        elif sample is not samples[-1]:
            file.layout.cached = True
        sample[extension] = member
    if dangling:
        file.lacks(
            f"In {file.path}, the links {listed(map(repr, dangling))} lead to no file in the "
            "archive. Write it again with `tar --dereference`."
        )
    for names, problem in (
        (unnamed, "were left out, as they have no extension"),
        (repeated, "each name more than one row"),
    ):
        if names:
            file.remarks.append(f"In {file.path}, {listed(map(repr, names))} {problem}.")
    notes = {at for at, key in enumerate(keys) if len(samples[at]) == 1 and _NOTES.search(key)}
    notes = {at for at in notes if samples[at].keys() <= {"md", "txt", "rst"}}
    kept = [at for at in range(len(keys)) if at not in notes]
    return [keys[at] for at in kept], [samples[at] for at in kept]


def _regular_chunk(file: File, data: Any, table: fast_scan.Table, part: slice) -> Chunk:
    offsets, sizes, starts = table.offsets[part], table.sizes[part], table.starts[part]
    chunk = Chunk(len(starts), {"key": table.keys[part]})
    indexer = members.Indexer(file, chunk, part.start, file.options.encoding)
    for at, extension in enumerate(table.extensions):
        spans = map(slice, offsets[:, at].tolist(), (offsets + sizes)[:, at].tolist())
        indexer.add(extension, sizes[:, at], map(data.__getitem__, spans))
    chunk.spans = starts, offsets[:, -1] + sizes[:, -1] - starts
    return chunk


def _walked_chunk(
    file: File, data: Any, keys: list[str], samples: list[_Sample], start: int
) -> Chunk:
    chunk = Chunk(len(keys), {"key": from_python(keys)})
    indexer = members.Indexer(file, chunk, start, file.options.encoding)
    for extension, found in transposed(samples, members.extensions_of(file, samples)).items():
        sizes = [m and (len(walk.content(data, m)) if m.is_sparse else m.size) for m in found]
        indexer.add(extension, sizes, (m and walk.content(data, m) for m in found))
    if not file.layout.cached:
        starts = np.array([next(iter(sample.values())).start for sample in samples])
        lasts = (next(reversed(sample.values())) for sample in samples)
        chunk.spans = starts, np.array([item.offset + item.size for item in lasts]) - starts
    return chunk


def _write(subset: Subset, out: BinaryIO) -> None:
    for record, copy in zip(subset.records(), subset.copy_numbers(), strict=True):
        if copy:  # WebDataset takes a key twice in a row for a fault.
            key = parse(record, (), subset.file)["key"]
            record = b"".join(
                walk.pack(f"{key}_copy{copy}{m.name[len(key) :]}", walk.content(record, m))
                for m in walk.walk(record)[0]
            )
        out.write(record)
    out.write(bytes(2 * walk.BLOCK))


FORMAT = Format(
    name="tar",
    suffixes=(".tar", ".tgz"),
    magic=rb"(?=.{,256}\0).{257}ustar",
    options=("key_split", "encoding"),
    cut=members.cut,
    scan=scan,
    batches=batches,
    parse=parse,
    by_offset=True,
    parse_mapped=parse_mapped,
    mirror=lambda subset: subset.as_file(_write),
)
