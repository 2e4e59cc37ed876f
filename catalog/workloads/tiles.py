"""OpenPath's loaders of pathology tiles: endless batches that resume where they stopped."""

import glob
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import loaders
from catalog.workloads._work import PathLike, Work, absolute, digest

__all__ = ["make_openpath_loader", "make_openpath_parquet_loader", "parse_openpath_path"]

_USAGE = "openpath:glob=A,B[:split=FILE][:mag=20]"
_SLIDES = 64

Transform = Callable[[Any], Any]
Collate = Callable[[list[Any]], Any] | None


def parse_openpath_path(dataset_str: str) -> tuple[str, str | None, float | None]:
    """The globs, the file that lists the slides to keep, and the magnification."""
    kind, *parts = dataset_str.replace("://", "\0").split(":")
    fields = dict(part.replace("\0", "://").partition("=")[::2] for part in parts if part)
    try:
        if kind == "openpath" and fields.keys() <= {"glob", "split", "mag"}:
            mag = float(fields["mag"]) if fields.get("mag") else None
            return fields["glob"], fields.get("split") or None, mag
    except (KeyError, ValueError):
        pass
    raise loaders.ShardcatError(f"The dataset is {dataset_str!r}. Give {_USAGE}.")


def make_openpath_loader(
    dataset_str: str,
    batch_size: int,
    num_workers: int,
    data_transform: Transform,
    collate_fn: Collate,
    shuffle: Any = 1000,
    prefetch_factor: int | None = 4,
    *,
    work: PathLike | None = None,
    skip_bad: bool = False,
    recursive: bool = False,
    **options: Any,
) -> loaders.Loader:
    """Tiles from tars. Any number for `shuffle` gives a global shuffle; a rule is passed on."""
    patterns, split, mag = parse_openpath_path(dataset_str)
    home = _indexed(
        work, patterns.split(","), recursive, format="tar", key_split="last", skip_bad=skip_bad
    )
    sql, tables = "SELECT sample_id FROM by_dataset.tiles WHERE jpg_length + json_length >= 0", {}
    if split:
        sql += " AND wsi_id::VARCHAR IN (SELECT value FROM slides)"
        tables["slides"] = _as_txt(Path(absolute(split)), home)
    if mag is not None:
        sql += f" AND try_cast(mag AS DOUBLE) = '{mag}'::DOUBLE"
    item = partial(_tar_item, data_transform)
    dataset = loaders.ManifestDataset(
        home.manifest(sql, with_=tables), columns=["jpg", "key"], transform=item
    )
    options |= {"shuffle": True if type(shuffle) is int else shuffle, "prefetch": prefetch_factor}
    return _loader(dataset, batch_size, num_workers, collate_fn, options)


def make_openpath_parquet_loader(
    dataset_str: str,
    batch_size: int,
    num_workers: int,
    data_transform: Transform,
    collate_fn: Collate,
    shuffle: Any = 50000,
    prefetch_factor: int | None = 4,
    *,
    work: PathLike | None = None,
    skip_bad: bool = False,
    recursive: bool = False,
    **options: Any,
) -> loaders.Loader:
    """Tiles from Parquet. Any number for `shuffle` mixes 64 slides, and decodes each only once."""
    pattern = dataset_str.removeprefix("parquet:").removeprefix("glob=")
    home = _indexed(work, [pattern], recursive, format="parquet", skip_bad=skip_bad)
    dataset = loaders.ManifestDataset(
        home.manifest("SELECT sample_id FROM by_dataset.tiles"),
        columns=["image_bytes", "slide_path", "x", "y"],
        transform=partial(_parquet_item, data_transform),
    )
    options["shuffle"] = loaders.Stream(_SLIDES) if type(shuffle) is int else shuffle
    options["prefetch"] = prefetch_factor
    return _loader(dataset, batch_size, num_workers, collate_fn, options)


def _indexed(work: PathLike | None, patterns: list[str], recursive: bool, **options: Any) -> Work:
    """The catalog belongs to the globs, so that another split or magnification scans nothing."""
    globs = [absolute(pattern) for pattern in patterns if pattern]
    globs = globs if recursive else [re.sub(r"\*+", "*", each) for each in globs]
    found = [each for each in globs if "://" in each or any(glob.iglob(each, recursive=True))]
    if not found:
        raise loaders.ShardcatError(f"No shards match {','.join(patterns)}. Check the path.")
    home = Work(work, "tiles", *globs)
    home.build(found, "tiles", replace=True, skip_bad_rows=True, **options)
    return home


def _as_txt(path: Path, home: Work) -> Path:
    """Only under that extension is a file taken for a list of words."""
    if path.suffix == ".txt":
        return path
    link = home.folder / f"{digest(str(path))}.txt"
    with suppress(FileExistsError):
        link.symlink_to(path)
    return link


def _tar_item(transform: Transform, row: dict[str, Any]) -> tuple[tuple[Any, None], str]:
    return (transform(row["jpg"]), None), row["key"]


def _parquet_item(transform: Transform, row: dict[str, Any]) -> tuple[tuple[Any, None], str]:
    return (transform(row["image_bytes"]), None), f"{row['slide_path']}_{row['x']}_{row['y']}"


def _loader(
    dataset: loaders.ManifestDataset,
    batch_size: int,
    num_workers: int,
    collate_fn: Collate,
    options: dict[str, Any],
) -> loaders.Loader:
    usual: dict[str, Any] = {
        "drop_last": True,
        "endless": True,
        "pin_memory": True,
        "on_error": "replace",
    }
    return loaders.Loader(
        dataset, batch_size, num_workers=num_workers, collate_fn=collate_fn, **usual | options
    )
