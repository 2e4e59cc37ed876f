"""Find the shards that lack an annotation, compute it, and commit as results arrive."""

import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path

from catalog import commit, records, store
from catalog.annotate.recipes import Recipe
from catalog.annotate.worker import Job, annotate_shard, forget_function
from catalog.parallel import choose_workers, map_shards
from catalog.planning import load_known
from catalog.progress import log, progress_bar, warn_all
from catalog.records import Dataset
from catalog.request import annotation_root
from catalog.saving import saving
from catalog.scanning import Place, ShardScan
from loaders import storage
from loaders.errors import ShardcatError, UsageError, unknown
from loaders.roots import Root
from loaders.streaming import Shard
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
    db: Path, name: str, recipe: Recipe, batch_size: int, redo: bool, workers: int | None
) -> AnnotateReport:
    if batch_size < 1:
        raise UsageError(f"batch_size is {batch_size}. Give 1 or more.")
    with store.reading(db) as connection:
        dataset = records.load_dataset(connection, db, name)
        known = load_known(connection, dataset.id)
        shards = [s for s in records.load_shards(connection, {name: dataset}) if s.rows]
        catalog_id = store.scalar(connection, "SELECT catalog_id FROM _index.meta")
    _check(dataset, recipe, shards)
    done = {
        shard: s.files[recipe.part].recipe for shard, s in known.items() if recipe.part in s.files
    }
    # The part after `#` sets one computation apart from the next, whose files must not replace it.
    version = next(iter(done.values()), f"{recipe.text}#")
    if redo or version.rpartition("#")[0] != recipe.text:
        version, done = f"{recipe.text}#{uuid.uuid4().hex}", {}
    root = dataset.roots.get(annotation_root(dataset)) or Root(
        annotation_root(dataset), name, f"{db}.annotations", ""
    )
    run, payload = uuid.uuid4().hex, {c.field: c.payload for c in _own(dataset, recipe) if done}
    decided = {name: choice for name, choice in payload.items() if choice is not None}
    todo = [shard for shard in shards if shard.name not in done or _is_lost(shard, recipe.part)]
    report = AnnotateReport(
        name, [c.name for c in _own(dataset, recipe)], 0, len(shards) - len(todo)
    )

    def job(shard: Shard) -> Job:
        relative = (
            f"{dataset.id}/{storage.digest(catalog_id, recipe.part, version)}/{shard.id}.arrows"
        )
        # An annotation that is being replaced is no input to its successor.
        inputs = [column for column in shard.dataset.columns if column.part != recipe.part]
        shard = replace(shard, dataset=replace(shard.dataset, columns=inputs))
        place = Place(f"{root.path}/{relative}", root.name, relative)
        return Job(run, recipe, batch_size, shard, place, dict(decided))

    def save(scans: list[ShardScan]) -> None:
        if scans:
            ids = {scan.shard: known[scan.shard].id for scan in scans}
            report.columns = _commit(db, name, root, recipe.part, version, scans, ids)

    size = sum(shard.entries[""].stamp.size for shard in todo)
    count = 1 if recipe.in_process else choose_workers(workers, len(todo), size)
    empty = 0
    try:
        with progress_bar(f"Annotating {name}", len(todo)) as step, saving(save) as add:
            for scan, shard in zip(
                map_shards(annotate_shard, map(job, todo), count), todo, strict=True
            ):
                if any(decided.setdefault(*choice) != choice[1] for choice in _choices(scan)):
                    scan = annotate_shard(
                        job(shard)
                    )  # The sidecar exists, and is only indexed anew.
                add(scan)
                report.annotated += 1
                empty += _empty_rows(scan)
                step()
    finally:
        forget_function()
    if empty and recipe.in_process:
        log.warning("The file has no value for %s; they hold NULL.", plural(empty, "row"))
    return report


def _own(dataset: Dataset, recipe: Recipe) -> list[records.Column]:
    return [column for column in dataset.columns if column.part == recipe.part]


def _check(dataset: Dataset, recipe: Recipe, shards: list[Shard]) -> None:
    single = recipe.prefix == recipe.part and recipe.inputs and not recipe.in_process
    taken = dataset.column(recipe.part) if single else None
    if recipe.part in dataset.settings.sidecars or (taken and taken.part != recipe.part):
        raise ShardcatError(
            f"The dataset {dataset.name!r} already has a column {recipe.part!r}. "
            "Name the annotation with --as."
        )
    names = ["sample_id", *(c.name for c in dataset.columns if c.part != recipe.part)]
    missing = [name for name in recipe.inputs or () if name not in names]
    if missing and shards and shards[0].dataset.unscanned:
        names = next(shards[0].batches(None, 256)).schema.names
    for name in missing:
        if name not in names:
            raise unknown("column", name, f"The dataset {dataset.name!r}", names)


def _is_lost(shard: Shard, part: str) -> bool:
    return not Path(shard.entries[part].file.path).exists()


def _choices(scan: ShardScan) -> list[tuple[str, bool]]:
    fields = (
        item for part in scan.parts.values() if part.index for item in part.index.fields.items()
    )
    return [(name, found.payload) for name, found in fields if found.payload is not None]


def _empty_rows(scan: ShardScan) -> int:
    indexes = (part.index for part in scan.parts.values() if part.index)
    return min(int(f.values.null_count) for index in indexes for f in index.fields.values())


def _commit(
    db: Path,
    name: str,
    root: Root,
    part: str,
    version: str,
    scans: list[ShardScan],
    ids: dict[str, int],
) -> list[str]:
    with store.writing(db) as connection:
        dataset = records.load_dataset(connection, db, name)
        dataset.roots.setdefault(root.name, root)
        mine = f"_index.shards WHERE dataset_id = {dataset.id}"
        now = dict(connection.sql(f"SELECT shard, shard_id FROM {mine}").fetchall())
        # A build may have replaced a shard while its annotation was computed.
        scans = [scan for scan in scans if now.get(scan.shard) == ids[scan.shard]]
        outdated = store.scalar(
            connection,
            "SELECT count(*) FROM _index.files WHERE part = ? AND recipe != ? "
            f"AND shard_id IN (SELECT shard_id FROM {mine})",
            part,
            version,
        )
        if outdated:
            commit.drop_parts(connection, dataset, [part])
        touched = commit.write_scans(connection, dataset, scans, version)
        notes = commit.publish(connection, db, dataset, None if outdated else touched)
    warn_all(notes)
    return [column.name for column in dataset.columns if column.part == part]
