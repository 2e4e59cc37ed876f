"""Find the shards whose annotation is missing or stale, compute it, and commit as it arrives."""

import uuid
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from catalog.annotate.annotators.base import ATTRIBUTES, Annotator
from catalog.annotate.inputs import dependents, is_stale
from catalog.annotate.worker import Job, annotate_shard, forget_function
from catalog.build import commit
from catalog.build.autosave import saving
from catalog.build.request import annotation_root
from catalog.build.scan import Place, ShardScan
from catalog.db import locks, records
from catalog.db.connection import Connection, open_catalog, scalar, transaction
from catalog.db.records import Dataset
from catalog.db.sqltext import script
from catalog.jobs.cluster import Cluster
from catalog.jobs.pool import choose_workers, map_shards
from catalog.jobs.progress import log, progress_bar, warn_all
from loaders import storage
from loaders.errors import ShardcatError, UnreadableError, UsageError, listed, unknown
from loaders.read.sequential import Shard
from loaders.storage.cache import Cache
from loaders.storage.roots import Root
from loaders.units import plural


@dataclass
class AnnotateReport:
    dataset: str
    columns: list[str] = field(default_factory=list)
    """The annotation's columns, as rows name them."""
    annotated: int = 0
    """Shards done by this run."""
    already: int = 0


def annotate(
    db: Path,
    name: str,
    annotator: Annotator,
    batch_size: int,
    redo: bool,
    workers: Cluster | int | None,
) -> AnnotateReport:
    if batch_size < 1:
        raise UsageError(f"batch_size is {batch_size}. Give 1 or more.")
    with locks.claim(db, f"the annotation {annotator.name!r} of {name!r}"):
        try:
            return _annotate(db, name, annotator, batch_size, redo, workers)
        finally:
            forget_function()


def _annotate(
    db: Path,
    name: str,
    annotator: Annotator,
    batch_size: int,
    redo: bool,
    workers: Cluster | int | None,
) -> AnnotateReport:
    with open_catalog(db) as connection:
        dataset = records.load_dataset(connection, db, name)
        versions = _versions(connection, dataset, annotator.name)
        shards = [s for s in records.load_shards(connection, {name: dataset}) if s.good_rows]
        catalog_id = scalar(connection, "SELECT catalog_id FROM _index.meta")
    _check(dataset, annotator, shards)
    part, current = annotator.name, next(iter(versions), "")
    if ATTRIBUTES in annotator.identity and not redo:
        current = _adopt(db, dataset, annotator, current)
    stale = {s.id for s in shards if part in s.entries and is_stale(s, part, annotator.inputs)}
    # With no result to keep it starts afresh, so that old types do not widen the new ones.
    all_stale = all(shard.id in stale for shard in shards if part in shard.entries)
    version = _choose_version(annotator, current, redo, all_stale)
    resumed, own, readers = version == current, _own(dataset, part), dependents(shards, part)
    root = dataset.roots.get(annotation_root(dataset)) or Root(
        annotation_root(dataset), name, f"{db}.annotations", ""
    )
    run, decided = uuid.uuid4().hex, dict(dataset.settings.payload)
    decided |= {c.field: c.payload for c in own if resumed and c.payload is not None}
    todo = [s for s in shards if not (resumed and _keep_result(s, part) and s.id not in stale)]
    ids = {shard.name: shard.id for shard in todo}
    report = AnnotateReport(name, [column.name for column in own], 0, len(shards) - len(todo))

    def job(shard: Shard) -> Job:
        relative = f"{dataset.id}/{storage.digest(catalog_id, part, version)}"
        # An annotation that is being replaced is no input to its successor.
        inputs = [column for column in shard.dataset.columns if column.part != part]
        shard = replace(shard, dataset=replace(shard.dataset, columns=inputs))
        folder = Place(f"{root.path}/{relative}", root.name, relative)
        return Job(run, annotator, batch_size, shard, folder, dict(decided), readers)

    def save(scans: list[ShardScan]) -> None:
        if scans:
            report.columns = _commit(db, name, root, part, version, scans, ids)

    size = sum(shard.entries[""].stamp.size for shard in todo)
    count = 1 if annotator.IN_PROCESS else choose_workers(workers, len(todo), size)
    empty, warnings = 0, list[str]()
    with (
        closing(map_shards(annotate_shard, map(job, todo), count)) as scans,
        progress_bar(f"Annotating {name}", len(todo)) as step,
        saving(save) as add,
    ):
        for scan, shard in zip(scans, todo, strict=True):
            warnings += scan.warnings
            choices = scan.choices().items()
            if any(decided.setdefault(field, choice) != choice for (_, field), choice in choices):
                # The sidecar exists, and is only indexed anew.
                scan = annotate_shard(job(shard))
            add(scan)
            report.annotated += 1
            empty += min(found.values.null_count for found in scan.fields().values())
            step()
    warn_all(warnings[:1])
    if empty and annotator.NULL_WARNING:
        log.warning(annotator.NULL_WARNING, plural(empty, "row"))
    if readers and (stale or not resumed):
        log.warning("Annotate again what was computed from %r: %s.", part, listed(sorted(readers)))
    return report


def _versions(connection: Connection, dataset: Dataset, part: str) -> list[str]:
    """The version of the annotation that the catalog holds, if it holds one."""
    sql = (
        "SELECT DISTINCT recipe FROM _index.files JOIN _index.shards USING (shard_id) "
        "WHERE part = ? AND dataset_id = ?"
    )
    return [version for (version,) in connection.execute(sql, [part, dataset.id]).fetchall()]


def _adopt(db: Path, dataset: Dataset, annotator: Annotator, current: str) -> str:
    """Take a version that has no record of attributes to be from the present ones."""
    text, _, mark = current.rpartition("#")
    if text != annotator.identity.rpartition(ATTRIBUTES)[0]:
        return current
    version = f"{annotator.identity}#{mark}"
    with transaction(db) as connection:
        connection.execute(script("rename_version"), [version, annotator.name, current, dataset.id])
    return version


def _choose_version(annotator: Annotator, current: str, redo: bool, afresh: bool) -> str:
    """The identity, then `#` and a mark that keeps its files apart from other versions'."""
    text = current.rpartition("#")[0]
    if redo:
        return f"{annotator.identity}#{uuid.uuid4().hex}"
    if text == annotator.identity and not afresh:
        return current
    if current and text != annotator.identity:
        was, now = (identity.partition(ATTRIBUTES)[0] for identity in (text, annotator.identity))
        was += " with other values" * (was == now)
        log.warning("Replacing %r, which was the %s. Another --as keeps both.", annotator.name, was)
    # Not random, so that a rerun finds the files of a run that was killed before any commit.
    return f"{annotator.identity}#{storage.digest(current)}"


def _own(dataset: Dataset, part: str) -> list[records.Column]:
    return [column for column in dataset.columns if column.part == part]


def _check(dataset: Dataset, annotator: Annotator, shards: list[Shard]) -> None:
    if annotator.name in dataset.settings.sidecars:
        raise ShardcatError(
            f"The dataset {dataset.name!r} already has a column {annotator.name!r}. "
            "Name the annotation with --as."
        )
    names = ["sample_id", *(c.name for c in dataset.all_columns if c.part != annotator.name)]
    missing = [name for name in annotator.inputs or () if name not in names]
    if missing and shards and shards[0].dataset.unscanned:
        names = next(shards[0].batches(None, 256)).schema.names
    for name in missing:
        if name not in names:
            raise unknown("column", name, f"The dataset {dataset.name!r}", names)


def _keep_result(shard: Shard, part: str) -> bool:
    """Whether the shard has a whole result. A damaged one is removed, to be computed again."""
    if (entry := shard.entries.get(part)) is None:
        return False
    try:
        entry.check(Cache())
    except UnreadableError:
        raise
    except ShardcatError:
        with suppress(OSError):
            Path(entry.file.path).unlink()
        return False
    return True


def _commit(
    db: Path,
    name: str,
    root: Root,
    part: str,
    version: str,
    scans: list[ShardScan],
    ids: dict[str, int],
) -> list[str]:
    with transaction(db) as connection:
        dataset = records.load_dataset(connection, db, name)
        dataset.roots.setdefault(root.name, root)
        mine = f"_index.shards WHERE dataset_id = {dataset.id}"
        now = dict(connection.sql(f"SELECT shard, shard_id FROM {mine}").fetchall())
        # A build may have replaced a shard while its annotation was computed.
        scans = [scan for scan in scans if now.get(scan.shard) == ids[scan.shard]]
        outdated = any(other != version for other in _versions(connection, dataset, part))
        if outdated:
            commit.drop_parts(connection, dataset, [part])
        touched = commit.write_scans(connection, dataset, scans, version)
        notes = commit.publish(connection, db, dataset, None if outdated else touched)
    warn_all(notes)
    return [column.name for column in _own(dataset, part)]
