"""`--sql`: a DuckDB expression over each row, payload included."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import pyarrow as pa

from catalog.annotate.annotators.base import STATE, Annotator, BatchFunction, Scope
from catalog.annotate.expression.reading import Macro, columns_in, macros_used, parse_expression
from catalog.annotate.expression.rules import check_expression
from catalog.annotate.expression.sandbox import Evaluator, sealed
from catalog.annotate.typed import as_type, dataset_types, first_type
from catalog.options import TEXT, Option
from loaders import storage
from loaders.errors import UsageError

# DuckDB plans the query and compiles its patterns for each batch, which takes some milliseconds.
_ROWS_AT_ONCE = 16_384


@dataclass
class Sql(Annotator):
    sql: Annotated[
        str,
        Option(
            TEXT,
            "A DuckDB expression over each row's columns, payload included, as the column that "
            "--as names. It may call the catalog's macros, and can read no file or other row.",
            "EXPR",
        ),
    ]

    READS_MORE = CALLS_MACROS = True

    def __post_init__(self) -> None:
        if self.as_ is None:
            raise UsageError("--sql needs a name for its column. Give it with --as.")
        names = sorted(set(columns_in(parse_expression(self.sql))))
        for name in names:
            if twins := [n for n in names if n != name and n.lower() == name.lower()]:
                raise UsageError(
                    f"--sql names both {name!r} and {twins[0]!r}, which SQL cannot tell apart. "
                    "Spell a column as its rows do, or rename one with `build --rename`."
                )
        self.name = self.prefix = self.as_
        self.identity, self.inputs = f"expression {self.sql!r}", names
        self._macros: list[Macro] = []
        self._types: dict[str, pa.DataType] = {}
        self._tried: Evaluator | None = None

    def __getstate__(self) -> dict[str, object]:
        """Another process opens a database of its own."""
        return vars(self) | {"_tried": None}

    @property
    def reuses_rows(self) -> bool:
        """Its identity follows macros and types, and no other rows."""
        return True

    def bind(self, scope: Scope) -> None:
        """The macros and the inputs' types decide its values as much as its text does."""
        self._macros = macros_used(parse_expression(self.sql), scope.macros())
        self._types = dataset_types(scope.shards, self.inputs or ())
        types = {name: str(kind) for name, kind in self._types.items()}
        self.identity = f"expression {self.sql!r}{STATE}{storage.digest(self._macros, types)[:12]}"

    def prepare(self, scope: Scope, folder: str) -> None:
        """Refuse what cannot run, before any row is computed."""
        check_expression(connection := sealed(), parse_expression(self.sql), self._macros)
        self._types_of_nulls = {"sample_id": pa.int64()} | {
            name: first_type(scope.shards, name) if kind == pa.null() else kind
            for name, kind in self._types.items()
        }
        no_rows = {name: pa.nulls(0, kind) for name, kind in self._types_of_nulls.items()}
        self._tried = Evaluator(connection, self.sql, self._macros)
        self._tried(pa.record_batch(no_rows))

    def stop(self) -> None:
        self._tried = None

    def batch_rows(self) -> int:
        """Bytes may be whole pictures or films, and so may values of an unknown type."""
        are_large = (kind == pa.null() or "binary" in str(kind) for kind in self._types.values())
        return super().batch_rows() if any(are_large) else _ROWS_AT_ONCE

    def start(self) -> BatchFunction:
        return partial(self._values, self._tried or Evaluator(sealed(), self.sql, self._macros))

    def _values(self, evaluate: Evaluator, batch: pa.RecordBatch) -> pa.ChunkedArray:
        columns = {"sample_id": batch["sample_id"]}
        for name, kind in self._types.items():
            is_blank = batch[name].null_count == len(batch)
            columns[name] = as_type(batch[name], self._types_of_nulls[name] if is_blank else kind)
        return evaluate(pa.record_batch(columns))
