"""WebDataset tar: the members that share a key are one row.

A row's fields are `key`, each member by its extension, and `json/<name>` for each key of its
`json` member. Archives whose rows are not each one run of plain members go through the cache.
"""

import mmap
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import pyarrow as pa

from loaders import settings
from loaders.arrays.address import Ranges
from loaders.arrays.columns import Columns
from loaders.arrays.names import JSON_FIELD
from loaders.arrays.widen import from_python
from loaders.errors import RowError, listed, reason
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
from loaders.formats.tar import fast_rows, fast_scan, walk
from loaders.formats.tar.walk import Member
from loaders.formats.tensor import npy
from loaders.formats.tensor.arrays import native
from loaders.formats.text import json_decode
from loaders.media.sniff import IMAGE_SUFFIXES

TEXTS, LABELS = ("txt", "text", "transcript"), ("cls", "cls2")
"""The extensions of members that hold text, and a whole number."""

_Sample: TypeAlias = dict[str, Member]
_CHUNK_ROWS = 4096
_BATCH_BYTES = 16 << 20
_MOST_EXTENSIONS = 200
_NOTES = re.compile(fast_scan.NOTES, re.IGNORECASE)


def scan(file: File) -> Iterator[Chunk]:
    data = _map(file)
    table = fast_scan.regular_samples(data, file.options.key_split == "last")
    keys, samples = ([], []) if table else _samples(file, data)
    file.layout.cached |= compression.is_compressed(file.path)
    file.layout.cache_bytes = len(data) if file.layout.cached else 0
    for start in range(0, len(table.keys if table else keys), _CHUNK_ROWS):
        part = slice(start, start + _CHUNK_ROWS)
        if table:
            yield _regular_chunk(file, data, table, part)
        else:
            yield _walked_chunk(file, data, keys[part], samples[part])


def batches(file: File, piece: int, fields: Fields) -> Iterator[pa.RecordBatch]:
    data = _map(file)
    records, size = [], 0
    for key, sample in zip(*_samples(file, data), strict=True):
        members = ((f"{key}.{ext}", walk.content(data, item)) for ext, item in sample.items())
        records.append(b"".join(walk.pack(name, body) for name, body in members))
        size += len(records[-1])
        if size >= _BATCH_BYTES:
            yield record_batch(records)
            records, size = [], 0
    yield record_batch(records)


def parse(record: bytes, fields: Fields, file: File) -> dict[str, Any]:
    row: dict[str, Any] = {}
    last = file.options.key_split == "last"
    for member in walk.walk(record)[0]:
        key, extension = _split(member.name, last)
        if not extension or not member.is_regular or row.setdefault("key", key) != key:
            continue
        wanted = fields is None or extension in fields
        if wanted or (extension == "json" and any(JSON_FIELD in name for name in fields or ())):
            value = _decode(extension, record[member.offset : member.offset + member.size])
            row[extension] = value
            if extension == "json" and type(value) is dict:
                row.update({JSON_FIELD + name: item for name, item in value.items()})
    return row


def parse_mapped(
    records: Ranges, fields: Collection[str], file: File, as_views: Collection[str]
) -> Columns | None:
    inner = [name for name in fields if name.startswith(JSON_FIELD)]
    wanted = {*fields, *(["json"] if inner else [])} - {"key", *inner}
    members = fast_rows.find(records, wanted, file.options.key_split == "last")
    if members is None:
        return None
    columns: dict[str, Any] = {"key": members.keys()} if "key" in fields else {}
    for extension in wanted & members.bodies.keys():
        bodies = members.bodies[extension]
        if extension in as_views:
            columns[extension] = bodies.views()
        elif decode := _decoder(extension):
            columns[extension] = list(map(decode, bodies.copy()))
        else:
            columns[extension] = bodies.copy()
    objects = [value if type(value) is dict else {} for value in columns.get("json", ())]
    for name in inner if objects else ():
        key = name.removeprefix(JSON_FIELD)
        columns[name] = [value.get(key) for value in objects]
    return columns


def _map(file: File) -> Any:
    """The archive as an object whose slices are bytes."""
    with compression.open_content(file.path) as content:
        if not content.seek(0, 2):
            raise file.bad("is empty, with no end-of-archive mark", "Fetch or write it again.")
        return mmap.mmap(content.fileno(), 0, access=mmap.ACCESS_READ)


def _split(name: str, last: bool) -> tuple[str, str]:
    """Key and extension. The extension is empty for files that belong to no sample."""
    base = name.rfind("/") + 1
    dot = name.rfind(".", base) if last else name.find(".", base)
    if dot <= base or name[base] == "." or (name[0] == "_" and re.match(r"__[^/]*__(/|$)", name)):
        return name, ""
    extension = name[dot + 1 :].lower()
    return name[:dot], "key_2" if extension == "key" else extension


def _samples(file: File, data: Any) -> tuple[list[str], list[_Sample]]:
    try:
        members = walk.list_archive(data)
    except ValueError as error:
        raise file.bad(f"is not a whole tar: {error}", "Fetch or write it again.") from error
    by_name: dict[str, Member] = {}
    keys: list[str] = []
    samples: list[_Sample] = []
    by_key: dict[str, _Sample] = {}
    dangling, unnamed, repeated = [], [], []
    last = file.options.key_split == "last"
    for member in members:
        key, extension = _split(member.name, last)
        if not extension:
            if member.is_regular and "." not in posixpath.basename(key):
                unnamed += [] if _NOTES.search(key) else [key]
            continue
        if not member.is_regular:
            by_name = by_name or {posixpath.normpath(item.name): item for item in members}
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
    for names, problem in (
        (dangling, "were left out, as they lead to no file in the archive"),
        (unnamed, "were left out, as they have no extension"),
        (repeated, "each name more than one row"),
    ):
        if names:
            file.warnings.append(f"In {file.path}, {listed(map(repr, names))} {problem}.")
    notes = {at for at, key in enumerate(keys) if len(samples[at]) == 1 and _NOTES.search(key)}
    notes = {at for at in notes if samples[at].keys() <= {"md", "txt", "rst"}}
    kept = [at for at in range(len(keys)) if at not in notes]
    return [keys[at] for at in kept], [samples[at] for at in kept]


def _decode(extension: str, body: bytes) -> Any:
    return decode(body) if (decode := _decoder(extension)) else body


def _decoder(extension: str) -> Callable[[bytes], Any] | None:
    """None for members that stay bytes."""
    return _DECODERS.get(extension.rpartition(".")[2])


def _array(body: bytes) -> Any:
    array = native(npy.view(pa.py_buffer(body))).copy()
    return array if array.dtype.kind in "biufc" else array.tolist()


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "json": json_decode.loads,
    "npy": _array,
    **dict.fromkeys(TEXTS, bytes.decode),
    **dict.fromkeys(LABELS, int),
}


def _regular_chunk(file: File, data: Any, table: fast_scan.Table, part: slice) -> Chunk:
    offsets, sizes, starts = table.offsets[part], table.sizes[part], table.starts[part]
    chunk = Chunk(len(starts), {"key": table.keys[part]})
    for at, extension in enumerate(table.extensions):
        spans = map(slice, offsets[:, at].tolist(), (offsets + sizes)[:, at].tolist())
        _add_member(file, chunk, extension, sizes[:, at], map(data.__getitem__, spans))
    chunk.spans = starts, offsets[:, -1] + sizes[:, -1] - starts
    return chunk


def _walked_chunk(file: File, data: Any, keys: list[str], samples: list[_Sample]) -> Chunk:
    chunk = Chunk(len(keys), {"key": from_python(keys)})
    extensions = dict.fromkeys(extension for sample in samples for extension in sample)
    if len(extensions) > _MOST_EXTENSIONS:
        raise file.bad(
            f"has {len(extensions):,} kinds of member, such as {listed(extensions, 3)}",
            "If its keys hold dots, pass --key-split last.",
        )
    for extension, members in transposed(samples, extensions).items():
        sizes = [m and (len(walk.content(data, m)) if m.is_sparse else m.size) for m in members]
        _add_member(file, chunk, extension, sizes, (m and walk.content(data, m) for m in members))
    if not file.layout.cached:
        starts = np.array([next(iter(sample.values())).start for sample in samples])
        lasts = (next(reversed(sample.values())) for sample in samples)
        chunk.spans = starts, np.array([item.offset + item.size for item in lasts]) - starts
    return chunk


def _add_member(
    file: File, chunk: Chunk, extension: str, sizes: Any, bodies: Iterable[bytes | None]
) -> None:
    """Index one kind of member. `bodies` is read only if their content is needed."""

    def decoded(decode: Callable[[bytes], Any]) -> list[Any]:
        values: list[Any] = []
        try:
            values.extend(body if body is None else decode(body) for body in bodies)
        except (ValueError, RowError) as error:
            name = f"{chunk.values['key'][len(values)]}.{extension}"
            raise file.bad(f"has a member {name!r} that cannot be read ({reason(error)})") from None
        return values

    suffix = extension.rpartition(".")[2]
    if suffix in (*TEXTS, *LABELS):
        chunk.values[extension] = from_python(decoded(partial(_decode, extension)))
        return
    if suffix == "npy":
        chunk.kinds[extension] = "tensor"
        sizes = decoded(lambda body: (*npy.view(pa.py_buffer(body)).shape, 1)[0])
    elif f".{suffix}" in IMAGE_SUFFIXES:
        chunk.kinds[extension] = "image"
    chunk.lengths[extension] = pa.array(sizes, pa.int64())
    if extension == "json":
        bodies, deepest = list(bodies), settings.NESTING.value
        values = json_decode.quick_loads(
            [b"{}" if body is None else body for body in bodies], deepest
        )
        values = values or decoded(partial(json_decode.checked_loads, deepest=deepest))
        objects = [value if type(value) is dict else {} for value in values]
        names = dict.fromkeys(chain.from_iterable(objects))
        settings.COLUMNS.check(len(names), f"The count of JSON keys in {file.path}")
        for name, column in transposed(objects, names).items():
            chunk.values[JSON_FIELD + name] = from_python(column)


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
    options=("key_split",),
    cut=lambda options: "last dot" if options.key_split == "last" else "",
    scan=scan,
    batches=batches,
    parse=parse,
    by_offset=True,
    parse_mapped=parse_mapped,
    mirror=lambda subset: subset.as_file(_write),
)
