"""A folder of image files. Its rows have `image`, `path`, `label` and the metadata file's columns.

Each folder is one shard. Its layout lists the files with their hashes, so reading lists no folder,
and an image that has changed is refused. A row's record is JSON that points at its file.
"""

import json
import os
import posixpath
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from loaders import storage
from loaders.arrays.widen import from_python
from loaders.errors import ShardcatError, listed
from loaders.formats.base import (
    Chunk,
    Fields,
    File,
    Folder,
    Format,
    Options,
    Outputs,
    Subset,
    record_batch,
    transposed,
)
from loaders.formats.text import csv, jsonl
from loaders.media.sniff import IMAGE_SUFFIXES
from loaders.storage import Stamp, paths

_METADATA = {"metadata.jsonl": jsonl.FORMAT, "metadata.csv": csv.FORMAT}
_KEYS = ("file_name", "filename", "file", "path", "image")
_OWN = ("image", "path")
_BATCH_ROWS = 4096


def stat(folder: str, relative: str, names: Sequence[str]) -> Stamp:
    """The files' total size, and in place of a time, a number that changes with any of theirs."""
    files = [paths.resolve(folder, name) for name in (*names, *_metadata_files(folder, relative))]
    stamps = [storage.stat(path) for path in files]
    times = ascii([names, [(stamp.size, stamp.mtime_ns) for stamp in stamps]]).encode()
    return Stamp(sum(stamp.size for stamp in stamps), xxhash.xxh3_64_intdigest(times) >> 1)


def survey(
    folder: str, relative: str, names: Sequence[str], label: str
) -> tuple[Stamp, dict[str, Any]]:
    """The folder's stamp, and the notes for its layout. `relative` is its path from the root."""
    now = stat(folder, relative, names)
    metadata = _metadata_files(folder, relative)
    notes = {
        "folder": relative,
        "label": label,
        "images": {name: _hash(_read(os.path.join(folder, name))) for name in names},
        "metadata": {name: storage.stamp(paths.resolve(folder, name)).hash for name in metadata},
    }
    return Stamp(now.size, now.mtime_ns, xxhash.xxh3_128_hexdigest(ascii(notes).encode())), notes


def scan(file: File) -> Iterator[Chunk]:
    file.layout.cached = True
    for rows in _rows(file):
        sizes = [storage.stat(os.path.join(file.path, row["image"][0])).size for row in rows]
        columns = transposed(rows)
        del columns["image"]
        values = {name: from_python(column) for name, column in columns.items()}
        file.layout.cache_bytes += sum(array.nbytes for array in values.values())
        yield Chunk(len(rows), values, {"image": pa.array(sizes)}, {"image": "image"})


def batches(file: File, piece: int, fields: Fields) -> Iterator[pa.RecordBatch]:
    return (record_batch([json.dumps(row).encode() for row in rows]) for rows in _rows(file))


def parse(record: bytes, fields: Fields, file: File) -> dict[str, Any]:
    row: dict[str, Any] = json.loads(record)
    if fields is None or "image" in fields:
        name, expected = row["image"]
        path = os.path.join(file.path, name)
        try:
            row["image"] = _read(path)
        except FileNotFoundError:
            raise _changed(path, "is missing") from None
        if _hash(row["image"]) != expected:
            raise _changed(path, "has changed since it was indexed")
    return row


def _changed(path: str, how: str) -> ShardcatError:
    return ShardcatError(
        f"{path} {how}. Run `catalog build` again and remake the manifest, or restore the file."
    )


def _read(path: str) -> bytes:
    with storage.open_file(path) as file:
        return file.read()


def _hash(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def _metadata_files(folder: str, relative: str) -> list[str]:
    """Those in the folder and its parents up to the root, nearest last, relative to the folder."""
    depth = 0 if relative == "." else relative.count("/") + 1
    names = ("../" * up + name for up in range(depth, -1, -1) for name in _METADATA)
    return [name for name in names if storage.is_file(paths.resolve(folder, name))]


def _rows(file: File) -> Iterator[list[dict[str, Any]]]:
    notes, described = file.layout.extra, dict[str, dict[str, Any]]()
    for name, digest in notes["metadata"].items():
        path = paths.resolve(file.path, name)
        here = paths.relative(file.path, os.path.dirname(path))
        for image, fields in _metadata(path, digest).get(here, {}).items():
            described[image] = described.get(image, {}) | fields
    if notes["metadata"] and (bare := [name for name in notes["images"] if name not in described]):
        file.warnings.append(f"In {file.path}, the metadata has no row for {listed(bare)}.")
    unseen = (name for name in described if name not in notes["images"])
    if lost := [name for name in unseen if not storage.exists(os.path.join(file.path, name))]:
        file.warnings.append(f"The metadata names {listed(lost)}, which {file.path} lacks.")
    images = list(notes["images"].items())
    for start in range(0, len(images), _BATCH_ROWS):
        yield [
            {"image": (name, digest), "path": posixpath.normpath(f"{notes['folder']}/{name}")}
            | {"label": notes["label"]}
            | described.get(name, {})
            for name, digest in images[start : start + _BATCH_ROWS]
        ]


@lru_cache(maxsize=4)  # The class folders of one split share a file.
def _metadata(path: str, digest: str) -> dict[str, dict[str, dict[str, Any]]]:
    """The rows of a metadata file, by the folder and the name of their image."""
    if storage.stamp(path).hash != digest:
        raise _changed(path, "has changed since it was indexed")
    file, format = File(path, Options()), _METADATA[os.path.basename(path)]
    for _ in format.scan(file):
        pass  # It refuses a bad file by line, and finds a CSV's types.
    rows = [row for batch in format.batches(file, 0, None) for row in batch.to_pylist()]
    if format.parse:
        rows = [format.parse(row["record"], None, file) for row in rows]
    found: dict[str, dict[str, dict[str, Any]]] = {}
    for number, row in enumerate(rows, 1):
        key = next((key for key in _KEYS if isinstance(row.get(key), str)), None)
        if key is None:
            raise file.bad(f"row {number:,} has no file_name", "Give each row its image's path.")
        folder, name = posixpath.split(posixpath.normpath(row.pop(key).replace("\\", "/")))
        if name in found.setdefault(folder or ".", {}):
            raise file.bad(f"row {number:,} is a second one for {name}", "Keep one for each image.")
        found[folder or "."][name] = {f"data_{k}" if k in _OWN else k: v for k, v in row.items()}
    return found


def _member(file: File, row: int) -> str:
    return os.path.join(file.path, list(file.layout.extra["images"])[row])


def _mirror(subset: Subset) -> Outputs:
    files: Outputs = {}
    lines = []
    for record, copy in zip(subset.records(), subset.copy_numbers(), strict=True):
        fields = parse(record, (), subset.file)
        stem, suffix = os.path.splitext(posixpath.basename(fields.pop("path")))
        name = f"{stem}{f'_copy{copy}' if copy else ''}{suffix}"
        files[f"{subset.name}/{name}"] = partial(_write_image, subset.file, record)
        fields.pop("image")
        lines.append(json.dumps({"file_name": name} | fields, ensure_ascii=False) + "\n")
    if lines and subset.file.layout.extra["metadata"]:
        text = "".join(lines).encode()
        files[f"{subset.name}/metadata.jsonl"] = partial(Path.write_bytes, data=text)
    return files


def _write_image(file: File, record: bytes, target: Path) -> None:
    target.write_bytes(parse(record, None, file)["image"])


FORMAT = Format(
    name="images",
    suffixes=IMAGE_SUFFIXES,
    scan=scan,
    batches=batches,
    parse=parse,
    folder=Folder(tuple(_METADATA), stat, survey, _member),
    mirror=_mirror,
)
