"""The user's own macros and views, as steps of a recipe."""

import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import duckdb

from catalog.db.connection import Connection, scalar
from catalog.db.sqltext import literal, names_in, quoted
from catalog.query.reuse import own_objects_in
from loaders.manifest.header import RecipeStep

_NAME = r'"(?:[^"]|"")+"|[^\s."(]+'
_DEFINITION = re.compile(rf"\s*CREATE (?=(?:MACRO|VIEW) (?:({_NAME})\.)?({_NAME}))")


class Definitions:
    def __init__(self, connection: Connection, texts: Iterable[str]) -> None:
        """`texts` are all the SQL that steps will be asked for."""
        text = "\n;".join(texts).lower()
        self._own = own_objects_in(connection, text, macros="(" in text)
        self._own &= names_in(text) if self._own else set()
        self._statements = _statements(connection) if self._own else {}
        if self._statements:  # Theirs may name others.
            self._own |= own_objects_in(connection, " ".join(self._statements.values()).lower())

    def named_in(self, sql: str) -> list[str]:
        return sorted(self._own & names_in(sql)) if self._own else []

    def steps(self, sql: str, inside: frozenset[str] = frozenset()) -> Iterator[RecipeStep]:
        """Those that this SQL needs, each after those that it needs itself."""
        for name in (name for name in self.named_in(sql) if name not in inside):
            if statement := self._statements.get(name):
                yield from self.steps(statement, inside | {name})
                yield RecipeStep(["catalog", "shell", "--", "-c", statement])
            else:
                yield RecipeStep([], note=f"Not recorded: how the catalog got {name}.")


def _statements(connection: Connection) -> dict[str, str]:
    """By name in lower case. Only an export spells out the defaults of a macro's parameters."""
    catalog = quoted(scalar(connection, "SELECT current_database()"))
    connection.execute("""ATTACH ':memory:' AS "@empty" (READ_WRITE)""")
    try:
        with tempfile.TemporaryDirectory() as folder:
            connection.execute(f'COPY FROM DATABASE {catalog} TO "@empty" (SCHEMA)')
            connection.execute(f'EXPORT DATABASE "@empty" TO {literal(folder)}')
            script = Path(folder, "schema.sql").read_text(encoding="utf-8")
    except (duckdb.BinderException, duckdb.CatalogException):
        return {}  # A broken view that the query does not read is no reason to refuse it.
    finally:
        connection.execute('DETACH "@empty"')
    statements = {}
    for text in (statement.query for statement in connection.extract_statements(script)):
        if (found := _DEFINITION.match(text)) and found[1] not in ("_index", "by_dataset"):
            schema = f"CREATE SCHEMA IF NOT EXISTS {found[1]}; " if found[1] else ""
            (name,) = names_in(found[2])
            statements[name] = f"{schema}CREATE OR REPLACE {text[found.end() :].strip()}"
    statements.pop("sample_tags", None)  # Its rows were typed in, and no command makes them again.
    return statements
