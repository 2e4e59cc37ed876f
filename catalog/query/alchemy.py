"""SQLAlchemy Core: the catalog's views as tables, and selects as DuckDB's SQL.

Importing SQLAlchemy takes 0.4 s, so only those who use it import this module.
"""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql.base import PGDialect
from sqlalchemy.sql.expression import ClauseElement

from catalog.db.connection import Connection
from catalog.db.sqltext import quoted
from loaders.errors import ShardcatError, UsageError, reason

_TYPES: dict[str, Any] = {
    "VARCHAR": sa.String,
    "BOOLEAN": sa.Boolean,
    "FLOAT": sa.Double,
    "DOUBLE": sa.Double,
    "DECIMAL": sa.Numeric,
    "BLOB": sa.LargeBinary,
    "DATE": sa.Date,
    "TIMESTAMP": sa.DateTime,
}


class _Dialect(PGDialect):
    """PostgreSQL's, but for the ways in which DuckDB reads the same text otherwise."""

    supports_statement_cache = False
    max_identifier_length = 9999

    def __init__(self) -> None:
        # The default style would double each `%`.
        super().__init__(paramstyle="named")  # type: ignore[no-untyped-call]
        self._backslash_escapes = False
        self.identifier_preparer.reserved_words = {
            *self.identifier_preparer.reserved_words,
            *_WORDS,
        }
        self.div_is_floordiv = False


_WORDS = ("qualify", "pivot", "unpivot", "summarize", "describe", "show", "lambda", "positional")


def reflect(connection: Connection, view: str) -> sa.Table:
    described = connection.sql(f"DESCRIBE {quoted(view)}").fetchall()
    columns = (sa.Column(name, _type(kind), quote=True) for name, kind, *_ in described)
    return sa.Table(view, sa.MetaData(), *columns)


def _type(name: str) -> Any:
    if name.endswith("[]"):
        return sa.ARRAY(_type(name.rstrip("[]")))
    if name.endswith(("INT", "INTEGER")):
        return sa.BigInteger
    return _TYPES.get(name.partition("(")[0], sa.types.NullType)


def compile_query(query: object) -> str:
    if not isinstance(query, ClauseElement):
        raise UsageError(f"The query is a {type(query).__name__}. Give SQL text or a select().")
    # A bare expression stands in a query of ours, where no table is called `samples`.
    options = {"literal_binds": True} | (
        {"include_table": False} if isinstance(query, sa.ColumnElement) else {}
    )
    try:
        return str(query.compile(dialect=_Dialect(), compile_kwargs=options))
    except sa.exc.SQLAlchemyError as error:
        raise ShardcatError(f"The select cannot be written as SQL: {reason(error)}.") from error
