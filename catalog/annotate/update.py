"""Repeat annotations as the catalog recorded them: all of a dataset's, or those that read one."""

import os
from contextlib import chdir
from dataclasses import dataclass

from catalog.annotate.annotators import CHOICES, choose_annotator
from catalog.annotate.dedup.run import DedupRequest, dedup
from catalog.annotate.inputs import dependents, is_stale, reads_in
from catalog.annotate.outdated import is_outdated
from catalog.annotate.run import AnnotateReport, annotate
from catalog.annotate.wording import the_annotations
from catalog.db import records
from catalog.db.connection import open_catalog
from catalog.db.locks import CatalogFile
from catalog.db.records import Call, Dataset, filled_shards
from catalog.jobs.cluster import Cluster
from loaders.errors import ShardcatError, UsageError
from loaders.progress import log
from loaders.read.scan import Shard

_NOT_RECORDED = "which a Python object or an older shardcat made. Annotate those as you first did."


@dataclass(frozen=True)
class Update:
    db: CatalogFile
    name: str
    workers: Cluster | int | None
    keep_results: bool = False
    dry_run: bool = False

    def all(self) -> AnnotateReport:
        """In the order in which they were made, and again after one that they were computed from.

        One that fails holds up only what is computed from it.
        """
        dataset, shards = self._load()
        if not dataset.annotations:
            raise UsageError(f"{self.name!r} has no annotation yet. Give one of {CHOICES}.")
        known, readers = _repeatable(dataset), _readers(dataset, shards)
        report, todo, changed = AnnotateReport(self.name), list(known), set[str]()
        failed, waiting = dict[str, ShardcatError](), set[str]()
        while todo:
            if (part := todo.pop(0)) in waiting or part in failed:
                continue
            try:
                done = self._repeat(part, known[part])
            except ShardcatError as error:
                failed[part] = error
                waiting |= readers[part]
                continue
            report.annotated += done.annotated
            report.planned += done.planned
            if done.planned:
                report.planned += _follow(part, readers[part] - waiting)
                waiting |= readers[part]
            if done.annotated:
                changed.add(part)
                todo += [p for p in known if p in readers[part] and p not in todo]
        dataset, shards = self._load()
        behind = [
            part
            for part in sorted(dataset.annotations - known.keys())
            if any(part not in shard.entries or is_stale(shard, part, None) for shard in shards)
        ]
        if self.dry_run:
            report.planned += [f"{p}: cannot be made. {error}" for p, error in failed.items()]
            report.planned += [f"{p}: is out of date, and needs its Python call" for p in behind]
        elif failed or behind:
            cause = next(iter(failed.values()), None)
            raise ShardcatError(_account(failed, waiting - failed.keys(), behind)) from cause
        shown = changed or dataset.annotations
        report.columns = [column.name for column in dataset.columns if column.part in shown]
        report.already = max(len(shards) * len(dataset.annotations) - report.annotated, 0)
        return report

    def after(self, part: str, report: AnnotateReport) -> None:
        """Bring up to date what was computed from an annotation, and add that to its report.

        The annotation itself is done, so one that cannot follow is named, and is no error.
        """
        dataset, shards = self._load()
        if part not in dataset.annotations:
            return
        known, readers = _repeatable(dataset), _readers(dataset, shards)
        if self.dry_run:
            report.planned += _follow(part, readers[part]) if report.planned else []
            return
        # A reader has fewer readers than what it reads, so this puts each after its inputs.
        left, waiting = [], set[str]()
        for other in sorted(readers[part], key=lambda other: (-len(readers[other]), other)):
            if other in waiting or not is_outdated(self.db, self.name, other):
                continue
            try:
                if other in known:
                    self._repeat(other, known[other])
                    report.followed.append(other)
                    continue
                left.append(other)
            except ShardcatError as error:
                log.warning(
                    "The annotation %r follows %r, and is now out of date: %s", other, part, error
                )
            waiting |= readers[other]
        if left:
            log.warning(
                "The annotation %r has changed, and the catalog cannot repeat %s, %s",
                *(part, the_annotations(left), _NOT_RECORDED),
            )
        if waiting:
            log.warning("Out of date until then: %s.", the_annotations(sorted(waiting)))

    def _load(self) -> tuple[Dataset, list[Shard]]:
        with open_catalog(self.db) as connection:
            dataset = records.load_dataset(connection, self.db, self.name)
            return dataset, filled_shards(connection, dataset)

    def _repeat(self, part: str, call: Call) -> AnnotateReport:
        db, name = self.db, self.name
        if "dedup" in call:
            return self._dedup(part, call)
        folder = db.path.parent / call.get("folder", "")
        with chdir(folder if folder.is_dir() else os.getcwd()):
            return annotate(
                *(db, name, choose_annotator(call), call.get("batch_size")),
                *(False, self.workers, call),
                keep_results=self.keep_results,
                dry_run=self.dry_run,
            )

    def _dedup(self, part: str, call: Call) -> AnnotateReport:
        if self.dry_run:
            line = f"{part}: all rows are grouped again, since some have changed"
            return AnnotateReport(self.name, planned=[line] * is_outdated(self.db, self.name, part))
        with open_catalog(self.db) as connection:
            datasets = records.load_datasets(connection, self.db)
        names = datasets.keys() & set(call["dedup"])
        # Some may have been deduplicated in another way since. One that has no record was cut off.
        leave = [n for n in names if datasets[n].settings.annotations.get(part, call) != call]
        options = {keyword: value for keyword, value in call.items() if keyword != "dedup"}
        done = dedup(self.db, DedupRequest.parse(datasets=names, **options), self.workers, leave)
        return AnnotateReport(self.name, annotated=done.annotated)


def _repeatable(dataset: Dataset) -> dict[str, Call]:
    return {p: call for p, call in dataset.calls.items() if call.get("function", "") is not None}


def _readers(dataset: Dataset, shards: list[Shard]) -> dict[str, set[str]]:
    """For each annotation, those that read it or name it in --where, directly or through others."""
    order = list(dataset.calls)  # Names can meet by chance, and must not make a circle.
    named = {(s, p) for at, p in enumerate(order) for s in dataset.named_by(p) if s in order[:at]}
    pairs = reads_in(shards) | named
    return {part: dependents(pairs, part) for part in dataset.annotations}


def _follow(part: str, readers: set[str]) -> list[str]:
    return [f"{other}: follows {part}, in the rows where that changes" for other in sorted(readers)]


def _account(failed: dict[str, ShardcatError], waiting: set[str], behind: list[str]) -> str:
    lines = [
        f"The annotation {part!r} could not be brought up to date. {error}"
        for part, error in failed.items()
    ]
    if waiting:
        lines.append(f"Until then, {the_annotations(sorted(waiting))} must wait.")
    if behind:
        lines.append(f"The catalog cannot repeat {the_annotations(behind)}, {_NOT_RECORDED}")
    return " ".join([*lines, "All else is up to date."])
