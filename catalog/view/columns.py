"""The columns that the page can chart, sort and group by, and how their values are written."""

import re
from dataclasses import dataclass
from typing import Literal

from duckdb.sqltypes import DuckDBPyType

from catalog.db import views
from catalog.db.keys import KEY
from catalog.db.sqltext import is_numeric, literal
from catalog.view.scope import Scope, spelled
from loaders.errors import unknown

_PLAIN = re.compile(r"-?\d+(\.\d+)?|true|false")
_MOST_DEPTH = 3
_LABEL_LETTERS = 200


@dataclass(frozen=True)
class Column:
    name: str
    """With dots, for a field of a struct."""
    sql: str
    kind: Literal["whole", "real", "flag", "text", "time", "list", "other"]
    in_corpus: bool
    """False for what only a manifest has."""

    @property
    def category(self) -> str:
        """SQL for what is counted or grouped, unless it is a list."""
        return f"strftime({self.sql}, '%Y-%m')" if self.kind == "time" else self.sql

    def equal_to(self, value: str | None) -> str:
        """The condition for a category that SQL has given as text."""
        if value is None:
            return f"{self.sql} IS NULL"
        is_plain = self.kind in ("whole", "flag") and _PLAIN.fullmatch(value)
        return f"{self.category} = {value if is_plain else literal(value)}"

    def having(self, value: str) -> str:
        """The condition for an item of a list."""
        return f"{literal(value)} IN {self.sql}::VARCHAR[]"


def label_of(value: str | None) -> str:
    if value is None:
        return "NULL"
    is_plain = value and value == value.strip() and value != "NULL"
    return (value if is_plain else literal(value))[:_LABEL_LETTERS]


def columns_of(scope: Scope) -> dict[str, Column]:
    """Those that say something of its rows: the manifest's, the data's, and then their places."""
    carried = [] if scope.manifest is None else scope.manifest.carried
    refs = [] if scope.manifest is None else scope.manifest.header.refs
    own = (c.sql_name for name in scope.names for c in views.visible(scope.datasets[name]))
    names = [*carried, *["dataset"] * (len(scope.names) > 1)]
    names += [*(role for role in views.ROLES if any(scope.has(role))), *own, "shard", "row_idx"]
    found: dict[str, Column] = {}
    corpus = scope.connection.sql(f"FROM {scope.corpus}")
    stored = dict(zip(corpus.columns, map(_kind, corpus.types), strict=True))
    stored = {name: kind for name, kind in stored.items() if name in names[len(carried) :]}

    def add(path: list[str], kind: DuckDBPyType) -> None:
        if kind.id == "struct" and len(path) < _MOST_DEPTH:
            for name, inner in kind.children:
                add([*path, name], inner)  # type: ignore[arg-type]
        else:
            name, sql = ".".join(path), ".".join(map(spelled, path))
            in_corpus = path[0] not in carried or stored.get(name) == _kind(kind)
            found.setdefault(name, Column(name, sql, _kind(kind), in_corpus))

    for name in dict.fromkeys(names):
        if name in scope.types and name not in (*refs, KEY):
            add([name], scope.types[name])
    return found


def column_named(columns: dict[str, Column], name: str) -> Column:
    if name not in columns:
        raise unknown("column", name, "This view", columns)
    return columns[name]


def _kind(kind: DuckDBPyType) -> Literal["whole", "real", "flag", "text", "time", "list", "other"]:
    name = str(kind)
    if is_numeric(name):
        return "whole" if "INT" in name else "real"
    if name.startswith(("DATE", "TIMESTAMP")) and not name.endswith("]"):
        return "time"
    if name.endswith("[]") and re.fullmatch(r"VARCHAR|BOOLEAN|U?\w*INT\w*", name[:-2]):
        return "list"
    return "flag" if name == "BOOLEAN" else "text" if name == "VARCHAR" else "other"
