"""The `Catalog` class: one method per command, with the same option names.

A method that takes `**options` gets its keywords from a dataclass, as `catalog.options` explains.
Each command's code is reached through `catalog.work`, which imports it on first use.
"""

import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import pyarrow as pa

from catalog import work
from catalog.db import records
from catalog.db.connection import Connection, open_catalog
from catalog.db.locks import CatalogFile
from catalog.db.records import Dataset
from catalog.options import Names, Parallel, PathLike, lazy_keywords_of, name_list
from loaders.errors import UsageError
from loaders.manifest.file import Manifest
from loaders.manifest.header import Origin
from loaders.storage import paths as urls

if TYPE_CHECKING:
    import sqlalchemy


class Catalog:
    """A catalog file: `path`, else $CATALOG_DB, else catalog.duckdb.

    Each call opens the file and closes it again, so a Catalog holds no lock between calls.
    With `wait`, a call waits for other processes' locks however long, so every rank may make it.

    Each method does what the command of its name does, and its keywords are that command's flags:
    `--max-per 5k` is `max_per="5k"` or `max_per=5000`. A Python keyword gains an underscore, as in
    `from_`. A flag that repeats takes a list, or a dict where it is NAME=VALUE. SQL may be text, or
    a SQLAlchemy expression over `samples`. A user's mistake raises `ShardcatError`.
    """

    def __init__(self, path: PathLike | None = None, *, wait: bool = False) -> None:
        chosen = path or os.environ.get("CATALOG_DB") or "catalog.duckdb"
        self.path = Path(os.path.abspath(os.path.expanduser(chosen)))
        self._db = CatalogFile(self.path, wait)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Nothing is held between calls, so there is nothing to release."""

    def __repr__(self) -> str:
        return f"Catalog({str(self.path)!r})"

    @property
    def samples(self) -> "sqlalchemy.Table":
        """The view `samples` as a SQLAlchemy table, for building selects."""
        with open_catalog(self._db) as connection:
            table = work.reflect(connection, "samples")
        # Selects join distinct Table objects, so the same one is kept while its columns last.
        kept: sqlalchemy.Table | None = getattr(self, "_samples", None)
        if kept is None or repr(kept) != repr(table):
            self._samples = kept = table
        return kept

    @lazy_keywords_of(lambda: work.Request)
    def build(self, *paths: PathLike | Sequence[PathLike], **options: Any) -> "work.BuildReport":
        """Index files, folders or globs as the dataset `name`, or bring that dataset up to date."""
        flat = [
            p for path in paths for p in ([path] if isinstance(path, str | os.PathLike) else path)
        ]
        targets = [work.Target.parse(one) for path in flat for one in work.unbraced(path)]
        request = work.Request.parse(paths=targets, **options)
        return work.build(self._db, request)

    @lazy_keywords_of(lambda: work.AnnotateRequest)
    def annotate(self, dataset: str, **options: Any) -> "work.AnnotateReport":
        """Add columns to a dataset, computing them for the shards that lack them.

        `function` may be any callable that maps a RecordBatch to a dict of columns. A class is made
        once in each worker. With nothing to compute named, all the dataset's annotations are
        brought up to date, except those that a Python object made.
        """
        request = work.AnnotateRequest.parse(dataset=dataset, **options)
        return work.run_request(self._db, request)

    @lazy_keywords_of(lambda: work.DedupRequest)
    def dedup(self, *datasets: Names, **options: Any) -> "work.DedupReport":
        """Give every row of these datasets a `dup_group` and a `dup_size`.

        `threshold` is a Jaccard similarity for text, by default 0.8, and a cosine for embeddings.
        """
        names = [name for some in datasets for name in name_list(some)]
        request = work.DedupRequest.parse(datasets=names, **options)
        report = work.dedup(self._db, request, request.workers)
        for name in sorted(set(names)):
            work.Update(self._db, name, request.workers).after(
                request.as_ or "dup", work.AnnotateReport(name)
            )
        return report

    def drop(
        self, dataset: str, *, annotation: str | None = None, purge: bool = False
    ) -> "work.DropReport | None":
        """Forget a dataset, or only one `annotation` of it. No file is deleted without `purge`.

        `purge` keeps the dataset, and deletes the files of its dropped annotations and of old
        versions. Manifests that read those stop loading. Forgetting a dataset gives no report.
        """
        if annotation is None and not purge:
            work.remove_dataset(self._db, dataset)
            return None
        return work.drop_annotation(self._db, dataset, annotation, purge)

    @lazy_keywords_of(lambda: Parallel)
    def verify(
        self, manifest: PathLike | None = None, *, deep: bool = False, **options: Any
    ) -> "work.VerifyReport":
        """Check the files of the catalog, or of a manifest. `deep` also decodes every row."""
        workers = Parallel.parse(**options).workers
        if manifest is not None:
            return work.verify_manifest(manifest, deep, workers)
        with self._session(None) as (connection, datasets):
            shards = records.load_shards(connection, datasets)
        return work.verify([(shard, None) for shard in shards], deep, workers)

    def expect(
        self,
        digest: str,
        *,
        dataset: str | None = None,
        file: PathLike | None = None,
        manifest: PathLike | None = None,
    ) -> None:
        """Raise unless the dataset, file or manifest has the digest that a recipe gives for it."""
        if [dataset, file, manifest].count(None) != 2:
            raise UsageError("Give one of --dataset, --file and --manifest.")
        if dataset is not None:
            work.expect_dataset(self._db, dataset, digest)
        if file is not None:
            work.expect_file(urls.absolute(file), digest)
        if manifest is not None:
            work.expect_manifest(urls.absolute(manifest), digest)

    def cache(
        self, action: str, manifest: PathLike | None = None, *, columns: Names | None = None
    ) -> dict[str, Any]:
        """`warm` this machine's cache for a manifest, or `clear` it. All give its `status`."""
        return work.cache_command(action, manifest, None if columns is None else name_list(columns))

    def query(self, sql: "work.Query", *, with_: Mapping[str, PathLike] | None = None) -> pa.Table:
        """The result of SQL text or a SQLAlchemy select. `with_` makes files into tables."""
        with (
            self._session(with_, text := work.as_text(sql)) as (connection, datasets),
            work.explained(datasets),
        ):
            return work.to_table(work.run_query(connection, text, datasets))

    @lazy_keywords_of(lambda: work.ManifestRequest)
    def manifest(
        self, sql: "work.Query", output: PathLike, **options: Any
    ) -> "work.ManifestReport":
        """Write the samples that a query selects, as `catalog query -o` does.

        The query's other columns come along in each row. `reuse` keeps an output that the same
        call made from the same inputs.
        """
        request = work.ManifestRequest.parse(sql=(text := work.as_text(sql)), **options)
        command = request.command()

        def write(inputs: str) -> work.ManifestReport:
            with self._session(request.with_, text, wait=request.reuse) as (connection, datasets):
                if not request.allow_incomplete:
                    self._check_annotations(connection, datasets, text)
                words = request.words(recipe := work.Recipe(output))
                origin = self._origin(connection, datasets, recipe, words, command.sql, inputs)
                origin = replace(origin, sql=text)
                return work.query_to_manifest(
                    connection, datasets, text, output, origin, request.ref
                )

        if request.reuse:
            return work.reusing(self._db, output, command, write, work.report_of)
        return write("")

    @overload
    def select(self, output: PathLike, **options: Any) -> "work.SelectReport": ...
    @overload
    def select(self, *, print_sql: Literal[True], **options: Any) -> str: ...
    @lazy_keywords_of(lambda: work.Selection)
    def select(self, output: PathLike | None = None, **options: Any) -> "work.SelectReport | str":
        """Write the best rows of each domain, up to a budget, or with `print_sql` give the SQL.

        Validation and test rows are left out, unless `from_`, `where` or `per` names `split`.
        A domain that has less than its budget is refused until `shortfall` is given. `weights` is a
        file or a dict, with tuples as keys if `per` has several columns. `after` is as for `mix`.
        """
        request = work.Selection.parse(**options)
        if request.print_sql == (output is not None):
            raise UsageError("Give either the manifest's path or print_sql=True.")
        command = request.command()

        def prepared(
            connection: Connection, datasets: dict[str, Dataset]
        ) -> tuple[work.Selection, work.Source]:
            settled, rows_of = work.prepare(connection, datasets, request)
            if not request.allow_incomplete:
                self._check_annotations(
                    connection, datasets, work.read_by(settled, rows_of, datasets)
                )
            return settled, rows_of

        if output is None:
            with self._session(request.with_) as (connection, datasets):
                if work.calls_payload(connection, command.sql):
                    raise UsageError("The stock shell has no payload(). Leave out --print-sql.")
                return work.selection_script(connection, datasets, *prepared(connection, datasets))

        def write(inputs: str) -> work.SelectReport:
            with self._session(request.with_, command.sql, wait=request.reuse) as (
                connection,
                datasets,
            ):
                settled, rows_of = prepared(connection, datasets)
                words = work.as_words(settled, rows_of, recipe := work.Recipe(output))
                origin = self._origin(connection, datasets, recipe, words, command.sql, inputs)
                return work.select(connection, datasets, settled, rows_of, output, origin)

        if request.reuse:
            return work.logged(
                work.reusing(self._db, output, command, write, work.select_report_of)
            )
        return work.logged(write(""))

    @lazy_keywords_of(lambda: work.MixRequest)
    def mix(
        self,
        manifests: Mapping[Any, float | str] | Sequence[tuple[PathLike, float | str]],
        output: PathLike,
        **options: Any,
    ) -> "work.MixReport":
        """Interleave manifests, given as {path: weight}. Short ones repeat.

        With no `size` it ends with the longest, and refuses to go through another over 4 times.
        `after` is {manifest: state} for earlier runs. The rows that they saw least come first.
        """
        pairs = list(manifests.items() if isinstance(manifests, Mapping) else manifests)
        request = work.MixRequest.parse(components=pairs, **options)

        def write(inputs: str) -> work.MixReport:
            with self._session(None, wait=request.reuse) as (connection, datasets):
                words = request.words(recipe := work.Recipe(output))
                origin = self._origin(connection, datasets, recipe, words, "", inputs)
                return work.mix(connection, datasets, request, output, origin)

        if request.reuse:
            return work.reusing(self._db, output, request.command(), write, work.mix_report_of)
        return write("")

    @lazy_keywords_of(lambda: work.RemainingRequest)
    def remaining(
        self, manifest: PathLike, state: "work.State", output: PathLike, **options: Any
    ) -> "work.RemainingReport":
        """Write the rows that the saved epoch has yet to give, and to `seen` those it has given.

        `state` is as for `trace`. It needs no catalog.
        """
        return work.remaining(
            work.RemainingRequest.parse(manifest=manifest, state=state, **options), output
        )

    @lazy_keywords_of(lambda: work.ExportRequest)
    def export(self, manifest: PathLike, folder: PathLike, **options: Any) -> "work.ExportReport":
        """Write a manifest's rows as indices, a mirror, or new shards. It needs no catalog.

        `parts` is the flag --part.
        """
        request = work.ExportRequest.parse(**options)
        return work.export(
            Manifest(manifest),
            urls.absolute(folder),
            request.as_,
            request.columns,
            request.shard_rows,
            request.parts,
            request.workers,
        )

    def show(self, manifest: PathLike | None = None) -> dict[str, Any]:
        """What the catalog holds, or a manifest, as `catalog show --json` prints it."""
        if manifest is None:
            return work.describe_catalog(self._db)
        with work.workspace(self._db) as space:
            return work.describe_manifest(space, Manifest(manifest))

    def diff(self, a: PathLike, b: PathLike) -> dict[str, Any]:
        """The rows added, removed and shared from `a` to `b`, as `catalog diff --json` prints."""
        with work.workspace(self._db) as space:
            return work.diff(space, Manifest(a), Manifest(b))

    def report(
        self,
        manifest: PathLike | None = None,
        *,
        output: PathLike,
        gallery: int = 12,
        seed: int = 0,
        in_order: bool = False,
    ) -> None:
        """Write one HTML page on the catalog, or on a manifest beside its corpus."""
        opened = None if manifest is None else Manifest(manifest)
        draw = None if in_order else operator.index(seed)
        work.write_report(self._db, opened, urls.absolute(output), gallery, draw)

    @lazy_keywords_of(lambda: work.TraceRequest)
    def trace(
        self, manifest: PathLike, state: "work.State", **options: Any
    ) -> list[dict[str, Any]]:
        """The rows of a `step`, or each time that a `sample` comes. It needs no catalog.

        `state` is a loader's `state_dict()`, a JSON file of it, or a Trainer's or Lightning's
        checkpoint.
        """
        return work.trace(Manifest(manifest), work.TraceRequest.parse(state=state, **options))

    def shell(self, *arguments: str, read_only: bool = False) -> int:
        """Run the DuckDB shell on the catalog, and return its exit status."""
        return work.run_shell(self._db, read_only, arguments)

    def _check_annotations(
        self, connection: Connection, datasets: dict[str, Dataset], sql: str
    ) -> None:
        """With nothing to check, the annotators are not imported."""
        if any(each.annotations or work.remote_payload(each) for each in datasets.values()):
            work.check_annotations(connection, self._db, datasets, sql)

    def _origin(
        self,
        connection: Connection,
        datasets: dict[str, Dataset],
        recipe: "work.Recipe",
        words: list[str],
        sql: str,
        inputs: str,
    ) -> Origin:
        """How a manifest came about. `sql` is all that the user wrote, and `inputs` the digest."""
        before = work.catalog_steps(connection, self._db, datasets, sql, recipe.datasets)
        steps = recipe.steps(before, [*words, "-o"])
        return Origin(work.this_command(), "", recipe=steps, inputs=inputs)

    @contextmanager
    def _session(
        self, with_: Mapping[str, PathLike] | None, sql: str = "", *, wait: bool = False
    ) -> Iterator[tuple[Connection, dict[str, Dataset]]]:
        with open_catalog(self._db.waiting(wait)) as connection:
            datasets = records.load_datasets(connection, self._db)
            with work.explained(datasets):
                work.attach_all(connection, with_)
            with work.payloads(connection, datasets, sql):
                yield connection, datasets
