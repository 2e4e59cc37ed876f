"""Find the shards whose annotation is missing or stale, compute it, and commit as it arrives."""

import uuid
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace

from catalog.annotate.annotators.base import Annotator
from catalog.annotate.found import Found, Work, versions_of
from catalog.annotate.identity import OPTIONS, identity_of
from catalog.annotate.plan import Plan, plan
from catalog.annotate.rejected import Tally
from catalog.annotate.worker import (
    Job,
    annotate_shard,
    clear_claims,
    forget_function,
    help_with,
)
from catalog.annotate.written import note_written
from catalog.build import commit
from catalog.build.autosave import saving
from catalog.build.scan import ShardScan
from catalog.db import locks, records
from catalog.db.connection import transaction
from catalog.db.locks import CatalogFile
from catalog.db.records import Call, Made
from catalog.db.sqltext import script
from catalog.jobs.cluster import Cluster
from catalog.jobs.pool import choose_workers, map_rows, map_shards
from loaders import storage
from loaders.errors import ShardcatError, UsageError, listed
from loaders.progress import log, progress_bar, warn_all
from loaders.read.scan import Shard
from loaders.storage.roots import Root
from loaders.units import plural


@dataclass
class AnnotateReport:
    """What `annotate` did to one dataset."""

    dataset: str
    columns: list[str] = field(default_factory=list)
    """The annotation's columns, as rows name them."""
    annotated: int = 0
    """Shards done by this run."""
    already: int = 0
    """Shards that had a current result before."""
    moved: int = 0
    """Result files that `keep_in` gave a new place."""
    followed: list[str] = field(default_factory=list)
    """The annotations that read this one, and were brought up to date after it."""
    planned: list[str] = field(default_factory=list)
    """With `dry_run`: what would be computed, and why, as a line for each annotation."""


def annotate(
    db: CatalogFile,
    name: str,
    annotator: Annotator,
    batch_size: int | None,
    redo: bool,
    workers: Cluster | int | None,
    call: Call,
    *,
    keep_results: bool = False,
    dry_run: bool = False,
) -> AnnotateReport:
    """`call` is recorded, and may have a `where`."""
    if batch_size is not None and batch_size < 1:
        raise UsageError(f"batch_size is {batch_size}. Give 1 or more.")
    how = uuid.uuid4().hex, redo, keep_results, dry_run
    run = Work(db, name, annotator, batch_size, workers, call, *how)
    annotator.fetch()
    if dry_run:
        return _foresee(run)
    work, helped = f"the annotation {annotator.name!r} of {name!r}", None
    with ExitStack() as stack:
        stack.callback(annotator.stop)
        stack.callback(forget_function)
        for last_try in locks.tries(db, f"{work} in {db}"):
            try:
                announce = stack.enter_context(locks.claim_now(db, work))
                break
            except locks.LockedError:
                # The run that has the claim commits all shards. Others compute some for it.
                version = locks.note_of(db, work).partition(" ")[2]
                made = Made(version, identity_of(annotator), [])
                if locks.note_of(db, work) == _note(made) and not call.get("where"):
                    run = replace(run, db=db.waiting(), redo=False)
                    helped = _help(run, made)
                    announce = stack.enter_context(locks.claim(run.db, work))
                    break
                if last_try:
                    raise
        # Only equal runs may help.
        report = _lead(run, lambda made: announce("" if call.get("where") else _note(made)))
    own = min(helped or 0, report.already)
    report.annotated, report.already = report.annotated + own, report.already - own
    return report


def _note(made: Made) -> str:
    return f"{storage.digest(sorted(made.digests.items()))} {made.version}"


def _foresee(run: Work) -> AnnotateReport:
    found = Found(run)
    todo = (planned := plan(run, found, lambda _: None)).todo
    columns = [column.name for column in found.own_columns]
    report = AnnotateReport(run.name, columns, already=len(found.shards) - len(todo))
    if todo:
        rows = plural(sum(shard.good_rows for shard in todo), "row")
        rows = f"up to {rows}" if planned.is_resumed and run.annotator.reuses_rows else rows
        shards = f"{len(todo):,} of {plural(len(found.shards), 'shard')}"
        report.planned = [f"{run.annotator.name}: {rows} in {shards} ({planned.why})"]
    return report


def _help(run: Work, made: Made) -> int:
    """From the last shard back, so that the leader waits for none until all are taken."""
    found, part = Found(run), run.annotator.name
    done = {s.id for s in found.shards if part in s.entries and found.version == made.version}
    todo = [s for s in reversed(found.shards) if s.id not in done or s.id in found.stale]
    before = found.dataset.settings.annotations.get(part, {})
    if todo and found.version == made.version and not run.annotator.continues(before):
        return 0
    found.prepare(made)
    jobs = (found.job(shard, made, {}) for shard in todo)
    workers = choose_workers(run.workers_wanted, len(todo), sum(shard.size for shard in todo))
    with closing(map_shards(help_with, jobs, workers)) as computed:
        return sum(computed)


def _lead(run: Work, announce: Callable[[Made], None]) -> AnnotateReport:
    name, annotator, found = run.name, run.annotator, Found(run)
    planned = plan(run, found, announce)
    part, shards, todo, version = annotator.name, found.shards, planned.todo, planned.made.version
    own, decided, afresh = found.own_columns, dict(planned.payload), planned.drops_columns
    if run.call.get("where") and not found.conditions:
        log.warning(
            "The annotation %r has all rows, and keeps them. With --redo, --where narrows it.", part
        )
    if changed := planned.replaced_for:
        keeps = "Another --as keeps both" if OPTIONS in changed else "--keep-results would keep it"
        log.warning(
            "Replacing the annotation %r, since %s changed. %s.", part, listed(changed), keeps
        )
    if planned.is_resumed:
        _record_kept(run, found, planned)
    if todo:
        found.prepare(planned.made)
    ids = {shard.name: shard.id for shard in todo}
    report = AnnotateReport(name, [column.name for column in own], 0, len(shards) - len(todo))

    def job(shard: Shard) -> Job:
        return found.job(shard, planned.made, decided)

    def save(scans: list[ShardScan]) -> None:
        nonlocal afresh
        if scans:
            report.columns = _commit(run, found.root, planned, scans, ids, afresh)
            afresh = False

    empty, warnings = 0, list[str]()
    rejected = Tally(shards, run.call.get("max_rejected"))
    for done in (shard for shard in shards if shard.name not in ids):
        rejected.add(done, done.entries[part].file.layout.extra)
    with (
        ExitStack() as stack,
        closing(map_rows(annotate_shard, map(job, todo), todo, run.workers_wanted)) as scans,
        progress_bar(f"Annotating {name}", len(todo)) as step,
        saving(save) as add,
    ):
        if todo:
            stack.callback(clear_claims, found.claims(version))
        for scan, shard in zip(scans, todo, strict=True):
            warnings += scan.warnings
            choices = scan.choices().items()
            if any(decided.setdefault(field, choice) != choice for (_, field), choice in choices):
                # The sidecar exists, and is only indexed anew.
                scan = annotate_shard(job(shard))
            # First, so that a run with too many stays unfinished.
            refused = rejected.add(shard, scan.parts[part].layout.extra)
            add(scan)
            report.annotated += 1
            nulls = min((found.values.null_count for found in scan.fields().values()), default=0)
            empty += max(nulls - refused - (shard.rows - shard.good_rows), 0)
            step()
    annotator.finish(found.folder(version).path)
    warn_all(warnings[:1])
    if todo:
        rejected.warn()
    if empty and annotator.NULL_WARNING:
        log.warning(annotator.NULL_WARNING, plural(empty, "row"))
    return report


def _record_kept(run: Work, found: Found, planned: Plan) -> None:
    """Record what the results that stay now count as, before any are added to them."""
    part, made, then = run.annotator.name, planned.made, found.made
    if planned.todo:  # The call and its conditions come with the first new result.
        made = replace(made, conditions=then.conditions if then else [])
    is_news = made != then if then else len(made.digests) > 1
    has_new_call = not planned.todo and found.dataset.settings.annotations.get(part) != planned.call
    if not (is_news or has_new_call):
        return
    may_fail = () if planned.todo or run.keep_results else (ShardcatError,)  # It may be read-only.
    with suppress(*may_fail), transaction(run.db) as connection:
        dataset = records.load_dataset(connection, run.db, run.name)
        if made.digests:
            dataset.settings.made[part] = made
        if has_new_call:
            dataset.settings.annotations[part] = planned.call
        records.save_dataset(connection, run.db, dataset)


def _commit(
    run: Work,
    root: Root,
    planned: Plan,
    scans: list[ShardScan],
    ids: dict[str, int],
    afresh: bool,
) -> list[str]:
    version = planned.made.version
    db, name, part = run.db, run.name, run.annotator.name
    with transaction(db) as connection:
        dataset = records.load_dataset(connection, db, name)
        if (kept_in := dataset.roots.setdefault(root.name, root).path) != root.path:
            raise ShardcatError(
                f"The annotations of {name!r} have just moved to {kept_in}. Run the command again."
            )
        mine = f"_index.shards WHERE dataset_id = {dataset.id}"
        now = dict(connection.sql(f"SELECT shard, shard_id FROM {mine}").fetchall())
        # A build may have replaced a shard while its annotation was computed.
        scans = [scan for scan in scans if now.get(scan.shard) == ids[scan.shard]]
        dataset.settings.annotations[part], dataset.settings.made[part] = planned.call, planned.made
        if run.annotator.MACROS:
            connection.execute(script(run.annotator.MACROS))
        outdated = afresh or any(
            other != version for other in versions_of(connection, dataset, part)
        )
        note_written(connection, db, dataset)  # Those that an earlier release wrote.
        if outdated:
            commit.drop_parts(connection, dataset, [part])
        touched = commit.write_scans(connection, dataset, scans, version)
        note_written(connection, db, dataset)
        notes = commit.publish(connection, db, dataset, None if outdated else touched)
    warn_all(notes)
    return [column.name for column in dataset.columns if column.part == part]
