"""`catalog build`: find the shards, scan those that are new, and commit as it goes."""

import gc
import os
import uuid
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace

import pyarrow as pa

from catalog.build import commit, idle_options, renaming, retype, spans
from catalog.build.autosave import saving
from catalog.build.inferred import Facts, infer
from catalog.build.leaving import Allowance
from catalog.build.media_columns import unite_media
from catalog.build.plan import BuildPlan, KnownShard, load_known, make_plan, recipe_of
from catalog.build.request import Request, resolve
from catalog.build.scan import Rules, ShardScan, ShardTask, scan_shard
from catalog.build.summary import summarize
from catalog.build.targets import Target
from catalog.db import records, views
from catalog.db.connection import Connection, open_if_built, scalar, transaction
from catalog.db.locks import CatalogFile, LockedError
from catalog.db.records import Dataset, Settings
from catalog.jobs.cluster import Cluster
from catalog.jobs.pool import THREADED_BYTES, Team, map_dividing
from loaders import formats, storage
from loaders.errors import ShardcatError, listed, unknown
from loaders.progress import log, progress_bar, warn_all
from loaders.storage import Lookup, Snapshot, reading
from loaders.storage.paths import is_url
from loaders.units import plural

Totals = tuple[int, int, int | None]
"""Shards, rows and tokens."""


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
    understood: list[tuple[str, str]] = field(default_factory=list)
    """If it changed the catalog: the formats, splits, columns, notes and what was left out."""


@dataclass
class _Before:
    """What the catalog held when the build began."""

    datasets: dict[str, Dataset] = field(default_factory=dict)
    shards: dict[str, KnownShard] = field(default_factory=dict)
    roots: dict[str, str] = field(default_factory=dict)
    """Where they were recorded, which after a move is not where they are."""
    had_bad: bool = False
    totals: Totals = (0, 0, None)
    view_is_current: bool = True
    retyping: retype.Retyping = field(default_factory=retype.Retyping)


def build(db: CatalogFile, request: Request) -> BuildReport:
    with ExitStack() as stack:
        # A full collection walks the plan and all waiting scans: a fifth of a build of small files.
        stack.callback(gc.set_threshold, *(thresholds := gc.get_threshold()))
        gc.set_threshold(*thresholds[:2], 1000)
        with reading(listed(request.paths, 1) or str(db), "shards"):
            lookup = Snapshot()
            request = request.through(lookup).pinned()
            for target in (*request.paths, *request.sidecars.values(), *request.files.values()):
                _check_exists(target)
            name = request.dataset_name
            with suppress(OSError):  # The commit reports a folder that cannot be made.
                db.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(commit.claim_dataset(db, name, wait=not db.wait))
            except LockedError:
                if not db.wait:
                    raise
                # Ranks that only check that nothing has changed need not wait for each other.
                if (unclaimed := _planned(db, request, lookup)).is_idle:
                    return unclaimed.run()
                stack.enter_context(commit.claim_dataset(db, name))
            planned = _planned(db, request, lookup)
        return planned.run()


def _check_exists(target: Target) -> None:
    if not target.exists:
        is_prefix = storage.exists(f"{target.base}.idx")  # As Megatron names a pair.
        remedy = f"Give {target}.bin." if is_prefix else "Check the path."
        raise ShardcatError(f"{target} does not exist. {remedy}")


def _planned(db: CatalogFile, request: Request, lookup: Lookup) -> "_Build":
    before = _look(db, name := request.dataset_name)
    dataset, old = resolve(request, before.datasets, lookup), before.datasets.get(name)
    same_rows = old is not None and old.settings.options == dataset.settings.options
    plan = make_plan(dataset, before.shards if same_rows else {}, request, lookup)
    if request.replace and not plan.paths:
        raise ShardcatError(f"Found no shards in {listed(request.paths)}. Check the path.")
    # --replace forgets the settings, but scans no shard that is unchanged.
    kept = (before.shards.get(shard) for shard in plan.paths if request.replace)
    dataset.settings = _with_tokens(dataset, plan, {s.files[""].format for s in kept if s})
    return _Build(db, request, dataset, plan, before, lookup)


def _with_tokens(dataset: Dataset, plan: BuildPlan, kept_formats: set[str]) -> Settings:
    """The settings, with the column that the shards' format counts, if nothing else is counted."""
    settings = dataset.settings
    if settings.tokens or "tokens" in settings.sidecars or dataset.column("tokens"):
        return settings
    names = {task.parts[""].place.format for task in plan.tasks} | kept_formats
    columns = (formats.get(name).tokens for name in names if name and not settings.sidecars_only)
    return replace(settings, tokens=next(filter(None, columns), None))


def _look(db: CatalogFile, name: str) -> _Before:
    with open_if_built(db) as connection:
        datasets = records.load_datasets(connection, db) if connection else {}
        if connection is None or name not in datasets:
            return _Before(datasets)
        return _Before(
            datasets,
            load_known(connection, datasets[name].id),
            dict(connection.sql("SELECT name, path FROM _index.roots").fetchall()),
            scalar(connection, "SELECT count(*) > 0 FROM bad_shards WHERE dataset = ?", name),
            _totals(connection, name),
            views.is_current(connection),
            retype.find(connection, datasets[name]),
        )


def _totals(connection: Connection, name: str) -> Totals:
    sql = "SELECT shards, rows, tokens FROM datasets WHERE dataset = ?"
    shards, rows, tokens = connection.execute(sql, [name]).fetchall()[0]
    return shards, rows, tokens


class _Build:
    def __init__(
        self,
        db: CatalogFile,
        request: Request,
        dataset: Dataset,
        plan: BuildPlan,
        before: _Before,
        lookup: Lookup,
    ) -> None:
        self._db, self._request, self._dataset, self._plan = db, request, dataset, plan
        old, pruning = before.datasets.get(dataset.name), request.prune or request.replace
        self._lookup = lookup
        self._needs_text_files = idle_options.check(dataset, old, plan, before.shards, lookup)
        self._report = BuildReport(dataset.name, missing=[] if pruning else plan.missing)
        self._removed = plan.retired + (plan.missing if pruning else [])
        self._report.removed = len(self._removed)
        self._inferred_for = sorted(plan.facts.keys() - {*self._removed, *plan.errors})
        self._id = uuid.uuid4().hex
        self._remarks: list[str] = []
        self._warnings: list[str] = []
        self._inferred = self._infer([plan.facts[shard] for shard in self._inferred_for])
        # With no shard left to keep, old columns and types must not linger either.
        is_all_new = bool(plan.paths) and not plan.may_keep and not self._report.missing
        # But a split must stay, or `select` would draw the rows that it held out.
        self._start_over = old is None or (is_all_new and (request.replace or not old.splits))
        columns = old.columns if old and not self._start_over else []
        self._decided = {(c.part, c.field): c.payload for c in columns if c.payload is not None}
        moved = any(before.roots.get(name) != root.path for name, root in dataset.roots.items())
        self._outdated = before.had_bad or moved or old is None or old.settings != dataset.settings
        self._view_is_current = before.view_is_current
        self._totals, self._all_scanned = before.totals, False
        self._retyping = retype.Retyping() if self._start_over else before.retyping
        self._scanned: set[str] = set()
        self._allowance: Allowance | None = None

    @property
    def is_idle(self) -> bool:
        """Whether running it would scan nothing and write nothing."""
        plan = self._plan
        return not (plan.tasks or plan.errors or self._removed or self._outdated or self._mistyped)

    @property
    def _mistyped(self) -> set[tuple[str, str]]:
        """The shard and part of each file at hand in which a column has not the dataset's type."""
        good = self._plan.paths.keys() - self._report.bad.keys()
        return {(shard, part) for shard, part in self._retyping.stale if shard in good}

    def _infer(self, shards: list[Facts]) -> dict[str, pa.Array]:
        dataset, columns = self._dataset, infer(shards, self._dataset.settings.options.edition)
        settings = dataset.settings
        for name in [] if settings.infers_roles else sorted(columns.keys() & views.ROLES):
            if name not in (settings.tokens, settings.domain):
                del columns[name]
                self._remarks.append(
                    f"{dataset.name!r} keeps its {name}, though its folders are named {name}=... "
                    "To take it from them, build it with --replace."
                )
        kinds = {name: records.type_bytes(column.type) for name, column in columns.items()}
        given = [(shard.relative, shard.given) for shard in shards if shard.given]
        digest = storage.digest(given) if given else ""
        dataset.settings = replace(settings, inferred=kinds, given=digest)
        return columns

    def run(self) -> BuildReport:
        for shard, error in self._plan.errors.items():
            self._note_bad(shard, error)
        self._scan_all(self._plan.tasks)
        if self._mistyped:
            self._scan_all(self._rescans())
        self._finish()
        return self._report

    def _rescans(self) -> list[ShardTask]:
        """For the mistyped files. Their shards keep their ids, as under another recipe."""
        now, mistyped = _look(self._db, name := self._dataset.name), self._mistyped
        for shard, part in mistyped:
            files = now.shards[shard].files
            files[part] = replace(files[part], recipe=f"mistyped{files[part].recipe}")
        if now.datasets[name].annotations:
            self._warnings.append(
                f"A column of {name!r} has another type now. An annotation that was computed from "
                "it stays as it is until `catalog annotate --redo`."
            )
        shards = {shard for shard, _ in mistyped}
        tasks = make_plan(self._dataset, now.shards, self._request, self._lookup).tasks
        return [task for task in tasks if task.shard in shards]

    def _scan_all(self, tasks: list[ShardTask]) -> None:
        report = self._report
        suffixes = {os.path.splitext(task.parts[""].place.path)[1] for task in tasks}
        threaded = min((THREADED_BYTES.get(suffix, 0) for suffix in suffixes), default=0)
        sizes = [task.size for task in tasks]
        workers = self._request.workers
        if not isinstance(workers, Cluster):  # Its nodes are not those that train.
            self._allowance = Allowance.of(self._id, self._dataset, sizes)
        self._rules = self._current_rules()
        jobs = ((self._rules, task) for task in tasks)

        def can_divide(at: int) -> bool:
            place = tasks[at].parts[""].place
            name = place.format or self._rules.format or formats.by_name(place.path)
            return bool(name and formats.get(name).scans_in_parts) and not is_url(place.path)

        with (
            closing(map_dividing(_scan, jobs, sizes, workers, can_divide, threaded, True)) as scans,
            progress_bar(f"Scanning {report.dataset}", len(tasks)) as step,
            saving(self._commit) as save,
        ):
            for scan, task in zip(scans, tasks, strict=True):
                scan = self._settled(scan, task)
                self._warnings += scan.warnings
                self._remarks += scan.remarks
                if scan.error is None:
                    if any(part.index for part in scan.parts.values()):
                        self._scanned.add(scan.shard)
                    save(scan)
                else:
                    self._note_bad(scan.shard, scan.error)
                step()
            self._all_scanned = True
        report.scanned = len(self._scanned)

    def _note_bad(self, shard: str, error: ShardcatError) -> None:
        self._report.bad[shard] = str(error)
        if self._request.skip_bad:  # Its old rows cannot be read any more.
            self._removed.append(shard)

    def _current_rules(self) -> Rules:
        s = self._dataset.settings
        dataset, decided = self._dataset, dict(self._decided)
        homes = {
            s.stored_name(n): (h, dataset.path(h.root, h.path)) for n, h in dataset.homes.items()
        }
        named = {s.stored_name(name): is_payload for name, is_payload in s.payload.items()}
        # A file's name may be digits.
        text = [*s.options.text, *(homes if s.options.edition >= 3 else ())]
        options = replace(s.options, text=text, types=self._retyping.types)
        given = s.format, options, s.sidecars_only, s.skip_bad_rows, named
        return Rules(*given, decided, homes, self._id, s.has_key_split, self._allowance)

    def _settled(self, scan: ShardScan, task: ShardTask) -> ShardScan:
        """The scan, redone if a shard ahead of it has since made other fields payload."""
        rules, choices = self._rules, scan.choices()
        if any(rules.choice(*key) not in (None, payload) for key, payload in choices.items()):
            return self._settled(scan_shard(rules, task), task)
        if not choices.items() <= self._decided.items():
            self._decided |= choices
            self._rules = self._current_rules()
        return scan

    def _commit(self, scans: list[ShardScan]) -> None:
        bad = self._report.bad
        # Settings that fit no shard are a mistake, and are not recorded.
        fits_none = self._start_over or 0 < len(bad) == len(self._plan.paths)
        if not scans and (fits_none or not (self._outdated or self._removed or bad)):
            if not (fits_none or self._view_is_current):
                commit.renew_views(self._db)
            return
        with transaction(self._db, commit.are_sparse(scans)) as connection:
            dataset, counted = self._current(connection)
            recipe = recipe_of(dataset.settings)
            touched = commit.write_scans(connection, dataset, scans, recipe, self._removed)
            unite_media(connection, dataset, touched)
            commit.write_inferred(connection, dataset, self._inferred_for, self._inferred)
            commit.drop_unused_roots(connection, self._db, dataset)
            if self._all_scanned:
                if not bad:
                    spans.check_given(connection, dataset, self._request.span)
                self._check_named(dataset)
                self._forget_lost_columns(dataset)
                self._retyping = retype.settle(connection, dataset)
            else:
                dataset.settings = _met_so_far(dataset)
            recount = counted != views.expression(dataset, "tokens")
            unheld = commit.publish(connection, self._db, dataset, None if recount else touched)
            self._write_bad(connection, dataset)
            self._totals = _totals(connection, dataset.name)
            summary = summarize(connection, dataset)
            self._report.understood = summary.lines(self._plan.listings, unheld + self._remarks)
        self._start_over, self._removed, self._view_is_current = False, [], True

    def _current(self, connection: Connection) -> tuple[Dataset, str | None]:
        """The catalog's dataset under this build's settings, and what its token totals sum."""
        wanted = self._dataset
        old = records.load_datasets(connection, self._db).get(wanted.name)
        roots = dict(wanted.roots)
        if old and (name := old.annotation_root) in old.roots:
            roots[name] = old.roots[name]  # It outlasts --replace, and may have moved meanwhile.
        if old and self._start_over:
            commit.drop_dataset(connection, old)
        if old is None or self._start_over:
            dataset = replace(wanted, columns=[], roots=roots)
            commit.create_dataset(connection, dataset)
            return dataset, None
        settings = replace(
            wanted.settings, annotations=old.settings.annotations, made=old.settings.made
        )
        dataset = replace(old, settings=settings, roots=old.roots | roots)
        renaming.rename_columns(dataset, old.settings)
        if dropped := old.settings.sidecars.keys() - wanted.settings.sidecars.keys():
            commit.drop_parts(connection, dataset, dropped)
        return dataset, None if dropped else views.expression(old, "tokens")

    def _check_named(self, dataset: Dataset) -> None:
        if self._needs_text_files and not self._report.bad:
            idle_options.check_text_files(dataset)
        own = [column.field for column in dataset.columns if not column.part]
        for name in self._request.text if own and not self._report.bad else ():
            if name not in own:
                raise unknown("column", name, f"For --text, the dataset {dataset.name!r}", own)
        renaming.check_found(dataset, self._request.rename)
        for given in (*self._request.index, *self._request.payload, *self._request.files):
            name = dataset.settings.rename.get(given, given)
            if (column := dataset.column(name)) is None:
                names = [column.name for column in dataset.columns]
                raise unknown("column", name, f"The dataset {dataset.name!r}", names)
            if column.part and given in self._request.files:
                raise ShardcatError(
                    f"--files takes a column of the shards, and {name!r} is not one."
                )
            if (
                column.part in dataset.annotations
                and column.payload != dataset.settings.payload[name]
            ):
                self._warnings.append(
                    f"{name!r} is an annotation. It changes place with `catalog annotate --redo`."
                )

    def _forget_lost_columns(self, dataset: Dataset) -> None:
        """A remembered --tokens or --domain may name a column that went with the old shards."""
        was, met = dataset.settings, _met_so_far(dataset)
        tokens = was.tokens if self._request.tokens else met.tokens
        domain = was.domain if self._request.domain else met.domain
        dataset.settings = replace(was, tokens=tokens, domain=domain)
        for role, then, now in ("tokens", was.tokens, tokens), ("domain", was.domain, domain):
            if then != now:
                lost = f"The dataset {dataset.name!r} has lost {then!r}, which was its --{role}."
                if dataset.column(role):
                    raise ShardcatError(f"{lost} To use its column {role!r}, pass --{role} {role}.")
                self._remarks.append(f"{lost} Pass --{role} again once it has such a column.")

    def _write_bad(self, connection: Connection, dataset: Dataset) -> None:
        connection.execute(f"DELETE FROM _index.bad_shards WHERE dataset_id = {dataset.id}")
        rows: list[dict[str, object]] = [
            {"dataset_id": dataset.id, "shard": _text(shard), "error": _text(error)}
            | {"path": _text(self._plan.paths[shard])}
            for shard, error in self._report.bad.items()
        ]
        records.insert_rows(connection, "bad_shards", rows)

    def _finish(self) -> None:
        report = self._report
        warn_all(list(dict.fromkeys(self._warnings)))
        if report.missing:
            log.warning(
                f"{plural(len(report.missing), 'shard')} of {report.dataset!r} cannot be found: "
                f"{listed(report.missing, 3)}. Restore them, or pass --prune to forget them."
            )
        errors = list(report.bad.values())
        if errors and (len(errors) == len(self._plan.paths) or not self._request.skip_bad):
            more = f" {len(errors) - 1:,} more shards are bad." if len(errors) > 1 else ""
            rest = " The good shards are indexed; --skip-bad goes on without the bad ones."
            raise ShardcatError(
                errors[0] + more + (rest if len(errors) < len(self._plan.paths) else "")
            )
        warn_all([f"Skipped: {error}" for error in errors])
        report.shards, report.rows, report.tokens = self._totals


def _met_so_far(dataset: Dataset) -> Settings:
    """The settings, less those for columns that a later shard may yet bring."""
    settings = dataset.settings
    named = filter(None, (settings.tokens, settings.domain, *settings.payload))
    names = {name for name in named if views.find(dataset, name)}
    return replace(
        settings,
        tokens=settings.tokens if settings.tokens in names else None,
        domain=settings.domain if settings.domain in names else None,
        payload={name: choice for name, choice in settings.payload.items() if name in names},
        files={name: home for name, home in settings.files.items() if name in names},
    )


def _scan(job: tuple[Rules, ShardTask], team: Team | None) -> ShardScan:
    return scan_shard(*job, team.count if team else 1)


def _text(value: str) -> str:
    """A file name that is not UTF-8 is spelled with escapes."""
    return value.encode(errors="backslashreplace").decode()
