"""Run an expression over Arrow batches, in a database that can reach nothing else."""

from bisect import bisect_left
from contextlib import suppress
from typing import Any

import duckdb
import pyarrow as pa

from catalog.annotate.expression.reading import Macro, definitions
from catalog.annotate.expression.shortcuts import with_shortcuts
from catalog.db.connection import Connection
from catalog.db.sqltext import script
from loaders.errors import MachineError, ShardcatError, UsageError, reason
from loaders.manifest.header import ROW_MASK

_CONFIG: dict[str, Any] = {
    "threads": 1,  # The workers share out the cores.
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_persistent_secrets": False,
}


def sealed() -> Connection:
    """An empty database with no files, network or extensions, whose settings cannot change."""
    connection = duckdb.connect(config=_CONFIG)
    connection.execute(script("annotate/seal"))
    return connection


class Evaluator:
    """Gives the expression's value for each row of a batch, in order."""

    def __init__(self, connection: Connection, expression: str, macros: list[Macro]) -> None:
        self._connection, self._macros = connection, macros
        self._query = f'SELECT ({expression}\n) AS value FROM "@rows"'
        self._faster = with_shortcuts(self._query, macros)
        try:
            for statement in definitions(macros):
                connection.execute(statement)
        except duckdb.Error as error:
            raise self._unbound(error) from None

    def __call__(self, batch: pa.RecordBatch) -> pa.ChunkedArray:
        """The batch has `sample_id`, by which an error names its row."""
        if self._faster != self._query:
            with suppress(duckdb.Error):  # A message is to quote what the user wrote.
                return self._values(self._faster, batch)
        try:
            return self._values(self._query, batch)
        except (duckdb.BinderException, duckdb.CatalogException) as error:
            raise self._unbound(error) from None
        except duckdb.OutOfMemoryException as error:
            raise MachineError(f"{reason(error)}. Lower --batch-size.") from None
        except duckdb.Error as error:
            at = bisect_left(range(len(batch)), True, key=lambda at: self._fails(batch[: at + 1]))
            if at == len(batch):
                raise self._unbound(error) from None
            raise ShardcatError(
                f"--sql fails on row {batch['sample_id'][at].as_py() & ROW_MASK:,}: "
                f"{reason(error)}. Mend it, or write try(...) around it to get NULL in such rows."
            ) from None

    def _values(self, query: str, batch: pa.RecordBatch) -> pa.ChunkedArray:
        self._connection.register("@rows", batch)
        try:
            return self._connection.sql(query).to_arrow_table()[0]
        finally:
            self._connection.unregister("@rows")

    def _fails(self, batch: pa.RecordBatch) -> bool:
        try:
            self._values(self._query, batch)
        except duckdb.Error:
            return True
        return False

    def _unbound(self, error: duckdb.Error) -> UsageError:
        is_own = any(f"{macro.name}(" in str(error).lower() for macro in self._macros)
        hint = " Give a macro all its arguments, also those that have defaults." * is_own
        return UsageError(f"--sql cannot be run: {reason(error)}. Mend the expression.{hint}")
