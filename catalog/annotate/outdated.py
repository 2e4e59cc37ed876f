"""Refuse SQL that reads an annotation that is unfinished, or whose code or inputs have changed."""

import os
import shlex
from functools import cache, partial

from catalog.annotate.annotators import choose_annotator, named_in
from catalog.annotate.annotators.base import STATE, Annotator, Scope
from catalog.annotate.annotators.function import Function
from catalog.annotate.expression.reading import macros_in
from catalog.annotate.found import stored_version
from catalog.annotate.identity import edits, identity_of
from catalog.annotate.inputs import has_new_inputs, is_stale, reads_in, state_of
from catalog.annotate.where import narrowed
from catalog.annotate.wording import the_annotations
from catalog.db import records
from catalog.db.connection import Connection, open_catalog, scalar
from catalog.db.locks import CatalogFile
from catalog.db.records import Call, Dataset, filled_shards
from catalog.db.sqltext import names_in, script
from catalog.query.gaps import OR_GO_ON, Reading, refuse_gaps, shards_in
from loaders.errors import ShardcatError, UsageError


def check_annotations(
    connection: Connection, db: CatalogFile, datasets: dict[str, Dataset], sql: str
) -> None:
    reading, checks = Reading(connection, datasets.values(), sql), _Checks(connection, db, datasets)
    refuse_gaps(connection, datasets.values(), reading, OR_GO_ON)
    for name, dataset in datasets.items():
        is_behind = cache(partial(checks.fail, dataset))
        for part, names in reading.annotations(dataset).items():
            behind = list(filter(is_behind, checks.with_inputs(dataset, part)))
            if behind and reading.reaches(names, shards_in(dataset)):
                raise ShardcatError(
                    f"In {name!r}, what {the_annotations(behind)} came from has changed since. "
                    f"Run `catalog annotate {shlex.quote(name)}`{OR_GO_ON}."
                )


def is_outdated(db: CatalogFile, name: str, part: str) -> bool:
    """Whether its own code or inputs have changed. Shards that merely lack it do not count."""
    with open_catalog(db) as connection:
        datasets = records.load_datasets(connection, db)
        return _Checks(connection, db, datasets).fail(datasets[name], part)


class _Checks:
    def __init__(
        self, connection: Connection, db: CatalogFile, datasets: dict[str, Dataset]
    ) -> None:
        self._connection, self._db, self._datasets = connection, db, datasets
        self._shards = cache(lambda name: filled_shards(connection, datasets[name]))
        self._macros = cache(lambda: macros_in(connection))
        self._reads = cache(lambda name: reads_in(self._shards(name)))

    def with_inputs(self, dataset: Dataset, part: str) -> list[str]:
        """The annotation, and those that it came from, directly or through others."""
        found, todo = set[str](), {part}
        while todo:
            found.add(part := todo.pop())
            if part in dataset.settings.annotations:
                todo |= dataset.named_by(part)
            if scalar(self._connection, script("has_inputs"), dataset.id, part):
                todo |= {source for source, reader in self._reads(dataset.name) if reader == part}
            todo &= dataset.annotations - found
        return sorted(found)

    def fail(self, dataset: Dataset, part: str) -> bool:
        """One that cannot be made, as when its file has moved, is no reason to stop a query."""
        try:
            return self._fail(dataset, part)
        except ShardcatError as error:
            if error.blames_machine and not isinstance(error, UsageError):
                raise
            return False

    def _fail(self, dataset: Dataset, part: str) -> bool:
        connection, call = self._connection, dataset.calls.get(part, {})
        version, made = stored_version(connection, dataset, part)
        identity = version.rpartition("#")[0]
        if "dedup" in call:
            names = sorted(self._datasets.keys() & set(call["dedup"]))
            shards = [shard for name in names for shard in self._shards(name)]
            return not identity.endswith(STATE + state_of(shards, call["on"]))
        has_sources = made is not None and len(made.digests) > 1
        if made and has_sources and self._is_edited(call, made.digests):
            return True
        reads_more = any(kind.READS_MORE for kind in named_in(call))
        where = call.get("where")
        if not (reads_more or where or scalar(connection, script("has_inputs"), dataset.id, part)):
            return False
        shards = self._shards(dataset.name)
        if where and "payload" in names_in(where):  # Trying it would read the whole dataset.
            return any(part in s.entries and has_new_inputs(s, part) for s in shards)
        if where:
            shards = narrowed(connection, self._datasets, dataset, shards, where)
        if reads_more:
            annotator = self._annotator(call)
            annotator.bind(Scope(shards, self._datasets, self._shards, self._macros, self._db))
            if made and has_sources:
                if identity_of(annotator) != made.digests:
                    return True
            elif annotator.identity != identity:
                return True
        return any(part in shard.entries and is_stale(shard, part, None) for shard in shards)

    def _is_edited(self, call: Call, digests: dict[str, str]) -> bool:
        """Not if that cannot be told, as for a Python object or a file that has gone."""
        try:
            return bool(edits(digests, self._annotator(call)))
        except ShardcatError:
            return False

    def _annotator(self, call: Call) -> Annotator:
        """As it would be made in the folder that the call came from."""
        folder = self._db.path.parent / call.get("folder", "")
        paths = {key: call[key] for key in call.get("paths", ()) if key != "function"}
        # What is a path in neither folder may be a model's name.
        files = {
            key: str(folder / path)
            for key, path in paths.items()
            if os.path.exists(folder / path) or os.path.exists(path)
        }
        annotator = choose_annotator(call | files)
        if isinstance(annotator, Function):
            annotator.folder = str(folder)
        return annotator
