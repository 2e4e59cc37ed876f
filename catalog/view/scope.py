"""The rows that the page has chosen, as SQL over an open catalog."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated

import duckdb
import msgspec
import numpy as np
import pyarrow as pa

from catalog.cards.reading import Rows
from catalog.cards.tokens import tokenizers_of
from catalog.db import records, spill, views
from catalog.db.connection import Connection, open_catalog, scalar
from catalog.db.keys import KEY
from catalog.db.records import Dataset
from catalog.db.sqltext import literal, quoted, script
from catalog.inspect.listing import datasets_of
from catalog.query.attach import attach
from catalog.query.made_ids import token_count
from catalog.query.payload import payloads
from catalog.query.run import explained, run_query
from catalog.query.to_manifest import query_to_manifest
from catalog.view.session import Session
from loaders.arrays.columns import Ints
from loaders.errors import UsageError
from loaders.manifest.file import Manifest
from loaders.manifest.header import Origin

SampleId = Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,18}$")]
"""It travels as text, which JavaScript keeps exact."""
ALL = "*"
MANIFEST = "manifest"
"""The name of the manifest's table."""


@dataclass(frozen=True)
class Selection:
    source: str = ""
    """A dataset, or ALL. By default the manifest, or else the first dataset."""
    where: str = ""
    hits: list[SampleId] | None = None
    """What a search has found."""


@dataclass
class Scope:
    session: Session
    connection: Connection
    datasets: dict[str, Dataset]
    names: list[str]
    """The datasets that its rows are from."""
    manifest: Manifest | None
    conditions: list[str] = field(default_factory=list)

    @cached_property
    def corpus(self) -> str:
        """All the rows of its datasets, as a table."""
        if len(self.names) == 1:
            return f"by_dataset.{spelled(self.names[0])}"
        if len(self.names) == len(self.datasets):
            return "samples"
        return f"(FROM samples WHERE dataset IN ({', '.join(map(literal, self.names))}))"

    @cached_property
    def table(self) -> str:
        """Its rows before any condition. A manifest's own columns hide the catalog's."""
        if self.manifest is None:
            return self.corpus
        own, corpus = {name.lower() for name in self.manifest.carried}, self.corpus
        if hidden := [n for n in self.connection.sql(f"FROM {corpus}").columns if n.lower() in own]:
            corpus = f"(SELECT * EXCLUDE ({', '.join(map(spelled, hidden))}) FROM {corpus})"
        return f"{MANIFEST} JOIN {corpus} USING (sample_id)"

    def rows(self, *more: str) -> str:
        """The end of a query: FROM, and WHERE with these conditions too."""
        each = [*self.conditions, *more]
        each = each if len(each) == 1 else [f"({one})" for one in each]
        return f"FROM {self.table}" + f" WHERE {' AND '.join(each)}" * bool(each)

    @cached_property
    def types(self) -> dict[str, duckdb.sqltypes.DuckDBPyType]:
        relation = self.connection.sql(f"FROM {self.table}")
        return dict(zip(relation.columns, relation.types, strict=True))

    @property
    def position(self) -> str:
        """SQL for a row's place in the manifest."""
        return f"{MANIFEST}.rowid" if self.manifest else "NULL"

    @property
    def order(self) -> str:
        """SQL that sorts its rows as they are stored, with no ties."""
        return self.position if self.manifest else "sample_id"

    @property
    def tokens(self) -> str:
        """SQL for the tokens that a row delivers."""
        if self.manifest and "tokens" in self.manifest.carried:
            return "TRY_CAST(tokens AS BIGINT)" if self.types["tokens"].id != "list" else "NULL"
        return token_count((self.datasets[name] for name in self.names), self.types)

    def has(self, role: views.Role) -> list[bool]:
        """For each of its datasets, whether the data fills this built-in column."""
        return [views.feeding(self.datasets[name], role) is not None for name in self.names]

    @property
    def version(self) -> str:
        """It changes with the catalog's rows and columns, and not with its tags."""
        return str(scalar(self.connection, script("view/version")))

    def tags_of(self, ids: Sequence[int]) -> dict[int, list[str]]:
        if not (ids and self.has_tags):
            return {}
        sql = script("view/tags_of", ids=", ".join(map(str, ids)))
        return dict(self.connection.sql(sql).fetchall())

    @property
    def has_tags(self) -> bool:
        """A catalog of an earlier release gets their table, and keys, from its first tag."""
        table = "FROM duckdb_tables() WHERE schema_name = '_index' AND table_name = 'tags'"
        is_there = KEY in self.types and scalar(self.connection, f"SELECT count(*) {table}")
        return bool(is_there and scalar(self.connection, "SELECT count(*) FROM _index.tags"))

    def reader(self, manifest: Manifest) -> Rows:
        known = tokenizers_of(manifest, self.datasets, self.session.db)
        return Rows(manifest, known, self.session.tokenizer)

    def drafted(self, ids: Sequence[int]) -> tuple[Rows, Ints]:
        """Only a manifest can be read, so this makes one of these samples. Gives their places."""
        sql, path = (
            f"SELECT unnest({list(ids)}) AS sample_id",
            Path(spill.private_folder(), "draft"),
        )
        origin = Origin("", sql)
        query_to_manifest(
            self.connection, self.datasets, sql, path, origin, total_order=True, to_train=False
        )
        stored = (draft := Manifest(path)).numbers(np.arange(len(draft)), "sample_id").tolist()
        return self.reader(draft), np.array(list(map(stored.index, ids)))


@contextmanager
def opened(session: Session, selection: Selection) -> Iterator[Scope]:
    """The catalog is held until the block ends, so read shards after it."""
    with open_catalog(session.db) as connection:
        datasets, manifest = records.load_datasets(connection, session.db), None
        if not datasets:
            raise UsageError(f"{session.db} has no datasets. Add one with `catalog build`.")
        if session.manifest and not selection.source:
            attach(connection, MANIFEST, session.manifest)
            names = datasets_of(manifest := Manifest(session.manifest))
        elif selection.source == ALL:
            names = list(datasets)
        else:
            name = selection.source or next(iter(datasets))
            names = [records.dataset_named(datasets, session.db, name).name]
        scope = Scope(session, connection, datasets, names, manifest)
        with payloads(connection, datasets, selection.where), explained(datasets):
            if where := _condition(connection, selection.where):
                scope.conditions.append(where)
                run_query(connection, f"SELECT sample_id {scope.rows()}", datasets)
            if selection.hits is not None:
                ids = pa.array(selection.hits, pa.string()).cast(pa.int64())
                connection.register("@hits", pa.table({"id": ids}))
                scope.conditions.append('sample_id IN (FROM "@hits")')
            yield scope


def spelled(name: str) -> str:
    """A name in SQL that users will read, so quoted only if it must be."""
    is_word = re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name) and name.lower() not in _RESERVED
    return name if is_word else quoted(name)


def _condition(connection: Connection, text: str) -> str:
    """It goes inside larger queries, so it must be one expression, and close all that it opens."""
    if not (text := text.strip().rstrip("; \n")):
        return ""
    text += "\n" * ("--" in text)
    # Bare, it cannot close a parenthesis. In parentheses, it can have no clause.
    is_one = len(connection.extract_statements(f"SELECT 1 WHERE {text}")) == 1
    with suppress(duckdb.ParserException):
        if is_one and connection.extract_statements(f"SELECT 1 WHERE ({text})"):
            return text
    raise UsageError(
        "A filter is one condition, as after WHERE: score > 0.5 AND label = 'cat'. "
        "For other SQL, use `catalog query`."
    )


def _reserved_words() -> frozenset[str]:
    with duckdb.connect(config={"threads": 1}) as connection:
        sql = "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category != 'unreserved'"
        return frozenset(word for (word,) in connection.sql(sql).fetchall())


_RESERVED = _reserved_words()
