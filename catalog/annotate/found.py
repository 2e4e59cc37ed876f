"""One annotation to compute for a dataset, and what the catalog holds for it."""

from dataclasses import dataclass, replace
from pathlib import Path

from catalog.annotate.annotators.base import Annotator, Scope
from catalog.annotate.expression.reading import macros_in
from catalog.annotate.identity import refuse_edits
from catalog.annotate.inputs import dependents, is_stale, reads_in
from catalog.annotate.where import any_of, matching, narrowed, refuse_own_columns, with_earlier
from catalog.annotate.worker import (
    Job,
    preparing,
)
from catalog.build.scan import Place
from catalog.db import records
from catalog.db.connection import Connection, open_catalog, scalar
from catalog.db.locks import CatalogFile
from catalog.db.records import Call, Column, Dataset, Made, default_folder, filled_shards
from catalog.db.sqltext import names_in
from catalog.jobs.cluster import Cluster
from catalog.query.gaps import Reading, refuse_gaps
from loaders import storage
from loaders.read.scan import Shard
from loaders.storage.paths import is_url
from loaders.storage.roots import Root


@dataclass(frozen=True)
class Work:
    db: CatalogFile
    name: str
    annotator: Annotator
    batch_size: int | None
    workers: Cluster | int | None
    call: Call
    id: str
    redo: bool
    keep_results: bool
    dry_run: bool

    @property
    def workers_wanted(self) -> Cluster | int | None:
        return 1 if self.annotator.IN_PROCESS else self.annotator.workers_for(self.workers)


class Found:
    """What the catalog holds of a dataset and one annotation."""

    def __init__(self, run: Work) -> None:
        self._run, part, inputs = run, run.annotator.name, run.annotator.inputs
        with open_catalog(run.db) as connection:
            datasets = records.load_datasets(connection, run.db)
            self.dataset = dataset = records.dataset_named(datasets, run.db, run.name)
            self.version, self.made = stored_version(connection, dataset, part)
            shards = filled_shards(connection, dataset)

            def chosen(where: str) -> list[Shard]:
                refuse_own_columns(dataset, where, part)
                reading = Reading(connection, datasets.values(), matching(dataset, where))
                refuse_gaps(connection, [dataset], reading)
                return narrowed(connection, datasets, dataset, shards, where)

            where = run.call.get("where")
            self.conditions: list[str] = [where] if where else []
            if where and self.version and not run.redo:
                self.conditions = with_earlier(dataset, shards, part, where)
                made = self.made.conditions if self.made else []
                is_new = where not in (any_of(self.conditions), *made)
                if is_new and "payload" not in names_in(where):
                    chosen(where)  # Beside the others, one that matches no row would go unnoticed.
            self.call = {key: value for key, value in run.call.items() if key != "where"}
            """With all of the conditions as its `where`."""
            if self.conditions:
                self.call = run.call | {"where": any_of(self.conditions)}
                shards = chosen(self.call["where"])
            self._catalog_id = scalar(connection, "SELECT catalog_id FROM _index.meta")
            macros = macros_in(connection) if run.annotator.CALLS_MACROS else []

        def shards_of(name: str) -> list[Shard]:
            with open_catalog(run.db) as connection:
                return filled_shards(connection, datasets[name])

        self.shards = shards
        self.scope = Scope(shards, datasets, shards_of, lambda: macros, run.db, run.workers)
        self.stale = {s.id for s in self.shards if part in s.entries and is_stale(s, part, inputs)}
        self.readers = dependents(reads_in(self.shards), part)
        self.root = annotations_root(run.db, dataset)

    @property
    def own_columns(self) -> list[Column]:
        return [c for c in self.dataset.columns if c.part == self._run.annotator.name]

    def folder(self, version: str) -> Place:
        part = self._run.annotator.name
        relative = f"{self.dataset.id}/{storage.digest(self._catalog_id, part, version)}"
        return Place(f"{self.root.path}/{relative}", self.root.name, relative)

    def claims(self, version: str) -> Path:
        """Where the processes that share the work keep their locks."""
        folder = self.folder(version)
        if is_url(folder.path):
            return Path(default_folder(self._run.db), folder.relative)
        return Path(folder.path)

    def prepare(self, made: Made) -> None:
        folder, annotator = self.folder(made.version).path, self._run.annotator
        with preparing(self.claims(made.version)), storage.reading(folder, "an annotation"):
            annotator.prepare(self.scope, folder)
        refuse_edits(made.digests, annotator)

    def _inherited(self, made: Made) -> str | None:
        """Where the same annotation lay before a build found all shards new, and started over."""
        run, last = self._run, self.dataset.settings.made.get(self._run.annotator.name)
        if run.redo or not (last and last.folder) or last.folder.startswith(f"{self.dataset.id}/"):
            return None
        is_same = (last.digests, last.definition) == (made.digests, run.annotator.DEFINITION)
        return f"{self.root.path}/{last.folder}" if is_same else None

    def job(self, shard: Shard, made: Made, decided: dict[str, bool]) -> Job:
        run, part = self._run, self._run.annotator.name
        # An annotation that is being replaced is no input to its successor.
        inputs = [column for column in shard.dataset.columns if column.part != part]
        return Job(
            run.id,
            run.annotator,
            made.digests,
            run.batch_size or run.annotator.batch_rows(),
            replace(shard, dataset=replace(shard.dataset, columns=inputs)),
            self.folder(made.version),
            self._inherited(made),
            self.claims(made.version),
            dict(decided),
            self.readers,
        )


def annotations_root(db: CatalogFile, dataset: Dataset) -> Root:
    name = dataset.annotation_root
    return dataset.roots.get(name) or Root(name, dataset.name, default_folder(db), "")


def stored_version(connection: Connection, dataset: Dataset, part: str) -> tuple[str, Made | None]:
    """The annotation's version, or '', and its record, unless an older release made it.

    The record outlasts the results, which go when their shards are rewritten.
    """
    made = dataset.settings.made.get(part) if part in dataset.annotations else None
    version = next(iter(versions_of(connection, dataset, part)), made.version if made else "")
    return version, made if made and made.version == version else None


def versions_of(connection: Connection, dataset: Dataset, part: str) -> list[str]:
    """The version of the annotation that the catalog holds, if it holds one."""
    sql = (
        "SELECT DISTINCT recipe FROM _index.files JOIN _index.shards USING (shard_id) "
        "WHERE part = ? AND dataset_id = ?"
    )
    return [version for (version,) in connection.execute(sql, [part, dataset.id]).fetchall()]
