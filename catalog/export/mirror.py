"""The exports that follow the corpus shard by shard: indices, and a mirror of its files."""

import json
import os
import posixpath
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from catalog.export import subsets
from loaders import storage
from loaders.arrays.columns import Ints
from loaders.errors import ShardcatError, unknown
from loaders.formats.compression import split_name
from loaders.manifest.file import Manifest
from loaders.manifest.header import ROW_MASK
from loaders.read.sequential import Shard, shards_in
from loaders.read.shard_file import ShardFile
from loaders.storage import paths

Files = dict[str, Callable[[Path], object]]

# What `datasets` saves beside its Arrow files, once for all of them.
_NOTES = ("dataset_info.json", "state.json")


def _chosen(manifest: Manifest) -> Iterator[tuple[Shard, Ints]]:
    """Each shard that is not held out, with its chosen rows in order, repeats included."""
    ids = np.sort(manifest.table()["sample_id"].to_numpy())
    selected = manifest.shards["selected"].to_numpy()
    used = np.bincount(manifest.dataset_codes, selected)[manifest.dataset_codes] > 0
    wanted = used & ~manifest.shards["held_out"].to_numpy()
    for shard, is_wanted in zip(shards_in(manifest), wanted, strict=True):
        if is_wanted:
            first, end = ids.searchsorted([shard.id << 32, (shard.id + 1) << 32])
            yield shard, ids[first:end] & ROW_MASK


def index_files(manifest: Manifest) -> Files:
    """`indices/<stem>.npy`. Where stems repeat, the shard's folders and dataset set them apart."""
    chosen = list(_chosen(manifest))
    spellings: tuple[Callable[[Shard], str], ...] = (
        _stem,
        _long_stem,
        lambda shard: posixpath.join(shard.dataset.name, _long_stem(shard)),
        lambda shard: posixpath.join(shard.dataset.name, shard.name),
    )
    for spell in spellings:
        files: Files = {
            _inside(f"indices/{spell(shard)}.npy"): partial(subsets.save_array, rows)
            for shard, rows in chosen
        }
        if len(files) == len(chosen):
            break
    return files


def _stem(shard: Shard) -> str:
    name = os.path.basename(shard.path)
    return name if shard.entries[""].format == "images" else split_name(name)[0]


def _long_stem(shard: Shard) -> str:
    return posixpath.join(posixpath.dirname(shard.name), _stem(shard))


def _inside(name: str) -> str:
    """The path with nothing that could lead out of the export's folder."""
    return "/".join(
        "__" if part == ".." else part for part in name.split("/") if part not in ("", ".")
    )


def mirror_files(manifest: Manifest, parts: Sequence[str] | None) -> Files:
    """The chosen rows of each file, under the name of its root's folder.

    `parts` narrows them to some sidecars and annotations, and the shards of some datasets.
    """
    folders = _folder_names(manifest)
    known = {*manifest.files["part"].to_pylist(), *(d.name for d in manifest.header.datasets)} - {
        ""
    }
    for part in set(parts or ()) - known:
        raise unknown("dataset, sidecar or annotation", part, manifest.path, sorted(known))
    files: Files = {}
    for shard, rows in _chosen(manifest):
        for part, entry in shard.entries.items():
            if parts is not None and (part or shard.dataset.name) not in parts:
                continue
            relative = paths.relative(entry.file.path, manifest.roots[entry.root])
            name = f"{folders[entry.root]}/{relative}"
            if entry.root.endswith(".annotations"):
                name = f"{folders[shard.entries[''].root]}.{part}/{_long_stem(shard)}.arrow"
            for path, write in _copies(_inside(name), entry, rows).items():
                if path in files and posixpath.basename(path) not in _NOTES:
                    raise ShardcatError(
                        f"Two files would be mirrored as {path}: some shard is in two datasets. "
                        "Export each dataset on its own, or use --as parquet."
                    )
                files[path] = write
    return files


def _folder_names(manifest: Manifest) -> dict[str, str]:
    """Each root's own folder name, or where two share one, the root's name."""
    names = {root: os.path.basename(path) or root for root, path in manifest.roots.items()}
    uses = Counter(
        name for name, _ in {(names[root], path) for root, path in manifest.roots.items()}
    )
    return {root: name if uses[name] == 1 else root for root, name in names.items()}


def _copies(name: str, entry: ShardFile, rows: Ints) -> Files:
    if entry.format == "images":
        return _image_files(name, entry, rows)
    files: Files = {name: partial(subsets.write_subset, entry, rows)}
    folder, stem = os.path.dirname(entry.file.path), os.path.splitext(entry.file.path)[0]
    if entry.format == "tsv" and storage.exists(f"{stem}.lineidx"):
        files[f"{os.path.splitext(name)[0]}.lineidx"] = partial(
            subsets.write_line_index, entry, rows
        )
    if entry.format == "arrow" and storage.exists(f"{folder}/dataset_info.json"):
        for note in _NOTES:
            if storage.exists(f"{folder}/{note}"):
                files[f"{posixpath.dirname(name)}/{note}"] = partial(_copy, f"{folder}/{note}")
    return files


def _copy(source: str, target: Path) -> None:
    with storage.open_file(source) as file:
        content = file.read()
    if source.endswith("state.json"):
        # `datasets` keys its caches by this, and the rows are no longer the same.
        content = json.dumps(json.loads(content) | {"_fingerprint": os.urandom(8).hex()}).encode()
    target.write_bytes(content)


def _image_files(folder: str, entry: ShardFile, rows: Ints) -> Files:
    module = subsets.record_format(entry)
    files: Files = {}
    lines = []
    for record, copy in zip(subsets.records(entry, rows), subsets.copy_numbers(rows), strict=True):
        fields = module.parse(record, (), entry.file)
        stem, suffix = os.path.splitext(posixpath.basename(fields.pop("path")))
        name = f"{stem}{f'_copy{copy}' if copy else ''}{suffix}"
        files[f"{folder}/{name}"] = partial(_write_image, entry, record)
        fields.pop("image")
        lines.append(json.dumps({"file_name": name} | fields, ensure_ascii=False) + "\n")
    if lines and entry.file.layout.extra["metadata"]:
        files[f"{folder}/metadata.jsonl"] = partial(_write_text, "".join(lines))
    return files


def _write_image(entry: ShardFile, record: bytes, target: Path) -> None:
    target.write_bytes(subsets.record_format(entry).parse(record, None, entry.file)["image"])


def _write_text(text: str, target: Path) -> None:
    target.write_text(text, encoding="utf-8")
