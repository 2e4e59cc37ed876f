"""Claim a folder for one manifest, and write the files that it still lacks."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from catalog.export import KINDS, fresh, mirror
from catalog.parallel import choose_workers, map_shards
from catalog.progress import progress_bar
from loaders import storage
from loaders.atomic import publish
from loaders.errors import ShardcatError, UsageError
from loaders.manifest.file import Manifest

_CLAIM = ".shardcat-export.json"


@dataclass(frozen=True)
class ExportReport:
    folder: Path
    written: int
    already: int


def export(
    manifest: Manifest, folder: Path, kind: str, shard_rows: int | None, workers: int | None
) -> ExportReport:
    if kind not in KINDS:
        raise UsageError(f"--as is {kind!r}. Choose from {', '.join(KINDS)}.")
    if shard_rows is not None and (kind in ("indices", "mirror") or not shard_rows):
        raise UsageError("--shard-rows takes a positive count, for parquet, arrow or webdataset.")
    files: dict[str, Callable[[Path], object]]
    if kind in ("indices", "mirror"):
        files = mirror.index_files(manifest) if kind == "indices" else mirror.mirror_files(manifest)
    else:
        shard_rows = shard_rows or fresh.rows_per_shard(manifest)
        files = fresh.fresh_files(manifest, kind, shard_rows)
    _claim(manifest, folder, kind, shard_rows)
    todo = [(folder / name, write) for name, write in files.items() if not (folder / name).exists()]
    size = 0 if kind == "indices" else fresh.selected_bytes(manifest) * len(todo) // len(files)
    with progress_bar("Exporting", len(todo)) as step:
        try:
            for _ in map_shards(_write, todo, choose_workers(workers, len(todo), size)):
                step()
        finally:
            fresh.close_manifest()
    return ExportReport(folder, len(todo), len(files) - len(todo))


def _write(job: tuple[Path, Callable[[Path], object]]) -> None:
    path, write = job
    with publish(path) as scratch:
        write(scratch)


def _claim(manifest: Manifest, folder: Path, kind: str, shard_rows: int | None) -> None:
    """Files that exist are taken as done, so the folder must hold nothing of another export."""
    # The fingerprint covers the samples. Their sidecars and annotations are exported too.
    parts = sorted(
        zip(*(manifest.files[name].to_pylist() for name in ("part", "hash")), strict=True)
    )
    held_out = manifest.shards["held_out"].to_pylist()
    identity = storage.digest(manifest.header.fingerprint, parts, held_out)
    claim = {"version": 1, "manifest": identity, "shard_rows": {}}
    try:
        claim = json.loads((folder / _CLAIM).read_bytes())
    except (OSError, ValueError):
        if folder.exists() and (
            not folder.is_dir() or set(os.listdir(folder)) - {f".{_CLAIM}.partial"}
        ):
            raise ShardcatError(f"{folder} is not an empty folder. Export to a new one.") from None
    if claim.get("manifest") != identity:
        raise ShardcatError(
            f"{folder} holds the export of another manifest. Export to a new folder, or delete it."
        )
    sizes = claim["shard_rows"]
    assert isinstance(sizes, dict)
    if sizes.setdefault(kind, shard_rows) != shard_rows:
        raise ShardcatError(
            f"{folder} was begun with --shard-rows {sizes[kind]}. Use that, or a new folder."
        )
    with publish(folder / _CLAIM) as scratch:
        scratch.write_text(json.dumps(claim))
