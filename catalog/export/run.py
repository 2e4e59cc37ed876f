"""Claim a folder for one manifest, and write the files that it still lacks."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa

from catalog.export import KINDS, mirror, reshard, tables, tokens
from catalog.export.changes import Changes, warn_of
from catalog.export.irregular import Forms, survey
from catalog.export.record import Record
from catalog.export.rows import Rows, chosen_columns, close_manifest, selected_bytes
from catalog.jobs.cluster import Cluster
from catalog.jobs.pool import choose_workers, map_shards
from loaders.errors import ShardcatError, UsageError, listed
from loaders.formats.base import Outputs
from loaders.manifest.file import Manifest
from loaders.manifest.token_ranges import ranged_column
from loaders.progress import log, progress_bar
from loaders.storage import objects, paths, reading
from loaders.storage.atomic import is_scratch, publish

_OLD = "An older shardcat began this export %s, and it is finished so. You can %s."


@dataclass(frozen=True)
class ExportReport:
    folder: str
    written: int
    already: int
    carried: tuple[str, ...] = ()
    """A mirror's folders of sidecars, each with a column that its shards do not hold."""


def export(
    manifest: Manifest,
    folder: str,
    kind: str,
    columns: Sequence[str] | None,
    shard_rows: int | None,
    parts: Sequence[str] | None,
    workers: Cluster | int | None,
) -> ExportReport:
    if parts is not None and kind != "mirror":
        raise UsageError("--part chooses among a mirror's files. Pass --as mirror.")
    if kind not in KINDS:
        raise UsageError(f"--as is {kind!r}. Choose from {', '.join(KINDS)}.")
    if shard_rows is not None and (kind in ("indices", "mirror") or not shard_rows):
        raise UsageError("--shard-rows takes a positive count, and is not for indices or a mirror.")
    if columns is not None and kind in ("indices", "mirror"):
        raise UsageError(
            f"--columns is for new shards, not --as {kind}. Export --as parquet or --as jsonl, "
            "or choose among a mirror's files with --part."
        )
    if kind in ("indices", "mirror") and ranged_column(manifest.carried):
        raise ShardcatError(
            f"Some rows of {manifest.path} are ranges of a sample's tokens, and --as {kind} holds "
            "whole samples only. Export --as parquet or --as megatron."
        )
    names = None if columns is None else chosen_columns(manifest, columns)
    with reading(folder, "a folder"):
        present = _listing(folder)
        record = Record(manifest, folder, present)
    changes = Changes()
    try:
        files, shard_rows = _files(manifest, kind, names, shard_rows, parts, record, workers)
        record.claim(kind, shard_rows, names)
        todo = [(f"{folder}/{name}", write) for name, write in files.items() if name not in present]
        size = (
            0 if kind == "indices" else selected_bytes(manifest) * len(todo) // max(len(files), 1)
        )
        with progress_bar("Exporting", len(todo)) as step:
            for made in map_shards(_write, todo, choose_workers(workers, len(todo), size)):
                changes.update(made)
                step()
    finally:
        warn_of(changes)
        close_manifest()
    return ExportReport(folder, len(todo), len(files) - len(todo), mirror.carried_folders(files))


def _files(
    manifest: Manifest,
    kind: str,
    columns: list[str] | None,
    shard_rows: int | None,
    parts: Sequence[str] | None,
    record: Record,
    workers: Cluster | int | None,
) -> tuple[Outputs, int | None]:
    """All the files of the export, and the rows in each. An old one ends as it was begun."""
    is_old = record.is_old(kind)
    if kind == "indices":
        return mirror.index_files(manifest), None
    if kind == "mirror":
        files = mirror.mirror_files(manifest, parts)
        if is_old and parts is None and (extra := mirror.carried_folders(files)):
            log.warning(_OLD, f"without {listed(extra)}", f"add them with --part {mirror.CARRIED}")
            files = {n: w for n, w in files.items() if not n.startswith(f"{mirror.CARRIED}/")}
        return files, None
    if kind == "megatron":
        chosen, shard_rows = tokens.choose(manifest, columns), shard_rows or max(len(manifest), 1)
        if columns is None and not is_old:
            tokens.check_unmasked(manifest)
        return reshard.token_files(manifest, chosen, shard_rows), shard_rows
    if is_old and columns is None and (refs := manifest.header.refs):
        log.warning(_OLD, f"with sample ids in {listed(refs)}", "get their rows in a new folder")
    rows = Rows.of(manifest, columns, follow=not is_old or columns is not None)
    shard_rows = shard_rows or rows.count_in(reshard.SHARD_BYTES)
    schema = None
    if kind in ("parquet", "arrow"):
        schema = tables.export_schema(rows, partial(_forms, rows, kind, record, workers))
    return reshard.fresh_files(rows, kind, schema, shard_rows), shard_rows


def _forms(
    rows: Rows, kind: str, record: Record, workers: Cluster | int | None, schema: pa.Schema
) -> Forms:
    """A folder's rows are surveyed once, and its files keep the schema of the first."""
    if kind not in record.forms:
        forms = survey(rows, schema, workers)
        if forms and record.is_begun(kind):
            how = f"with {listed(forms)} in the nearest plain type"
            log.warning(_OLD, how, "get the values as written in a new folder")
            forms = {}
        record.forms[kind] = forms
    return record.forms[kind]


def _write(job: tuple[str, Callable[[Path], object]]) -> Changes:
    path, write = job
    with publish(path) as scratch:
        made = write(scratch)
    return made if isinstance(made, Counter) else Changes()


def _listing(folder: str) -> set[str]:
    """The files below a folder, by their paths from it. Unfinished ones are left out."""
    if paths.is_url(folder):
        return {url[len(folder) + 1 :] for url in objects.LIVE.below(folder)}
    files = (Path(home, name) for home, _, names in os.walk(folder) for name in names)
    return {os.path.relpath(file, folder) for file in files if not is_scratch(file)}
