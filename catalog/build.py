"""`catalog build`: find the shards, scan those that are new, and commit as it goes."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from catalog import commit, records, store
from catalog.parallel import choose_workers, map_shards
from catalog.planning import KnownShard, Plan, load_known, make_plan, recipe_of
from catalog.progress import progress_bar, warn_all
from catalog.records import Dataset
from catalog.request import Request, annotation_root, resolve
from catalog.saving import saving
from catalog.scanning import Rules, ShardScan, ShardTask, scan_shard
from catalog.store import Connection
from loaders.errors import ShardcatError, listed, unknown
from loaders.units import plural


@dataclass
class BuildReport:
    """What a dataset holds after a build, and what the build did."""

    dataset: str
    shards: int = 0
    rows: int = 0
    tokens: int | None = None
    scanned: int = 0
    removed: int = 0
    missing: list[str] = field(default_factory=list)
    """Shards that are not on disk, and stay in the catalog until `prune`."""
    bad: dict[str, str] = field(default_factory=dict)
    """Why each bad shard could not be indexed."""


def build(db: Path, request: Request) -> BuildReport:
    for target in (*request.paths, *request.sidecars.values()):
        if not os.path.exists(target.base):
            raise ShardcatError(f"{target} does not exist. Check the path.")
    datasets: dict[str, Dataset] = {}
    known: dict[str, KnownShard] = {}
    had_bad = False
    if store.exists(db):
        with store.reading(db) as connection:
            datasets = records.load_datasets(connection, db)
            if found := datasets.get(request.dataset_name):
                known = load_known(connection, found.id)
                bad = f"SELECT count(*) FROM _index.bad_shards WHERE dataset_id = {found.id}"
                had_bad = store.scalar(connection, bad) > 0
    dataset, old = resolve(request, datasets), datasets.get(request.dataset_name)
    if old and old.settings.options != dataset.settings.options:
        known = {}
    plan = make_plan(dataset, known, list(request.paths))
    if request.replace and not plan.paths:
        raise ShardcatError(f"Found no shards in {listed(request.paths)}. Check the path.")
    return _Build(db, request, dataset, old, plan, had_bad).run()


class _Build:
    def __init__(
        self,
        db: Path,
        request: Request,
        dataset: Dataset,
        old: Dataset | None,
        plan: Plan,
        had_bad: bool,
    ) -> None:
        self._db, self._request, self._dataset, self._plan = db, request, dataset, plan
        self._report = BuildReport(dataset.name, bad=dict(plan.errors))
        pruning = request.prune or request.replace
        self._removed = list(plan.missing) if pruning else []
        self._report.missing = [] if pruning else plan.missing
        # With no shard left to keep, old columns and types must not linger either.
        self._start_over = old is None or (
            bool(plan.paths) and not plan.may_keep and not self._report.missing
        )
        self._report.removed = len(self._removed)
        columns = old.columns if old and not self._start_over else []
        self._decided = {(c.part, c.field): c.payload for c in columns if c.payload is not None}
        self._outdated = had_bad or old is None or old.settings != dataset.settings
        self._outdated |= old is not None and any(
            name not in old.roots or old.roots[name].path != root.path
            for name, root in dataset.roots.items()
        )
        self._warnings: list[str] = []
        self._notes: list[str] = []

    def run(self) -> BuildReport:
        tasks, report = self._plan.tasks, self._report
        workers = choose_workers(self._request.workers, len(tasks), sum(t.size for t in tasks))
        scans = map_shards(_scan, ((self._rules(), task) for task in tasks), workers)
        with (
            progress_bar(f"Scanning {report.dataset}", len(tasks)) as step,
            saving(self._commit) as save,
        ):
            for scan, task in zip(scans, tasks, strict=True):
                scan = self._settled(scan, task)
                self._warnings += scan.warnings
                if scan.error is None:
                    report.scanned += any(part.index for part in scan.parts.values())
                    save(scan)
                else:
                    report.bad[scan.shard] = scan.error
                    # Its old rows are no longer in the file.
                    self._removed += [scan.shard] if scan.is_new and self._request.skip_bad else []
                step()
        self._finish()
        return report

    def _rules(self) -> Rules:
        s = self._dataset.settings
        return Rules(s.format, s.options, s.sidecars_only, s.payload, dict(self._decided))

    def _settled(self, scan: ShardScan, task: ShardTask) -> ShardScan:
        """The scan, redone if a shard ahead of it has since made other fields payload."""
        rules = self._rules()
        choices = {
            (part, name): found.payload
            for part, scanned in scan.parts.items()
            for name, found in (scanned.index.fields.items() if scanned.index else ())
            if found.payload is not None
        }
        if any(rules.choice(*key) not in (None, payload) for key, payload in choices.items()):
            return self._settled(scan_shard(rules, task), task)
        self._decided |= choices
        return scan

    def _commit(self, scans: list[ShardScan]) -> None:
        bad = self._report.bad
        # Settings that fit no shard are a mistake, and are not recorded.
        fits_none = self._start_over or 0 < len(bad) == len(self._plan.paths)
        if not scans and (fits_none or not (self._outdated or self._removed or bad)):
            return
        with store.writing(self._db) as connection:
            dataset, recount = self._current(connection)
            recipe = recipe_of(dataset.settings)
            touched = commit.write_scans(connection, dataset, scans, recipe, self._removed)
            for name in (*self._request.index, *self._request.payload):
                if not dataset.column(name):
                    names = [column.name for column in dataset.columns]
                    raise unknown("column", name, f"The dataset {dataset.name!r}", names)
            self._notes = commit.publish(
                connection, self._db, dataset, None if recount else touched
            )
            connection.execute(f"DELETE FROM _index.bad_shards WHERE dataset_id = {dataset.id}")
            rows: list[dict[str, object]] = [
                {"dataset_id": dataset.id, "shard": _text(shard), "error": _text(error)}
                | {"path": _text(self._plan.paths[shard])}
                for shard, error in self._report.bad.items()
            ]
            records.insert_rows(connection, "bad_shards", rows)
        self._start_over, self._removed = False, []

    def _current(self, connection: Connection) -> tuple[Dataset, bool]:
        """The dataset as the catalog has it now, under this build's settings."""
        wanted = self._dataset
        old = records.load_datasets(connection, self._db).get(wanted.name)
        if old and self._start_over:
            if not self._request.replace and not set(old.settings.paths) <= set(
                wanted.settings.paths
            ):
                raise ShardcatError(f"Another build has just made {wanted.name!r}. Run this again.")
            commit.drop_dataset(connection, old)
        if old is None or self._start_over:
            dataset = replace(wanted, columns=[])
            commit.create_dataset(connection, dataset)
            return dataset, False
        kept = {name: root for name, root in old.roots.items() if name == annotation_root(old)}
        dataset = replace(old, settings=wanted.settings, roots=wanted.roots | kept)
        if dropped := old.settings.sidecars.keys() - wanted.settings.sidecars.keys():
            commit.drop_parts(connection, dataset, dropped)
        return dataset, bool(dropped) or old.settings.tokens != wanted.settings.tokens

    def _finish(self) -> None:
        report = self._report
        if report.missing:
            self._notes.append(
                f"{plural(len(report.missing), 'shard')} of {report.dataset!r} cannot be found: "
                f"{listed(report.missing, 3)}. Restore them, or pass --prune to forget them."
            )
        warn_all(self._warnings)
        warn_all(self._notes)
        errors = list(report.bad.values())
        if errors and (len(errors) == len(self._plan.paths) or not self._request.skip_bad):
            more = f" {len(errors) - 1:,} more shards are bad." if len(errors) > 1 else ""
            rest = " The good shards are indexed; --skip-bad goes on without the bad ones."
            raise ShardcatError(
                errors[0] + more + (rest if len(errors) < len(self._plan.paths) else "")
            )
        warn_all([f"Skipped: {error}" for error in errors])
        with store.reading(self._db) as connection:
            totals = "SELECT shards, rows, tokens FROM datasets WHERE dataset = ?"
            report.shards, report.rows, report.tokens = connection.execute(
                totals, [report.dataset]
            ).fetchall()[0]


def _scan(job: tuple[Rules, ShardTask]) -> ShardScan:
    return scan_shard(*job)


def _text(value: str) -> str:
    """A file name that is not UTF-8 is spelled with escapes."""
    return value.encode(errors="backslashreplace").decode()
