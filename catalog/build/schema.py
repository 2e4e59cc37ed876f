"""Grow a dataset's columns to hold what a scan found."""

from collections.abc import Iterable
from dataclasses import replace

import pyarrow as pa

from catalog.build import renaming
from catalog.build.index_file import FieldIndex
from catalog.build.path_columns import MIXED
from catalog.db.connection import Connection
from catalog.db.records import BUILT_IN, Column, Dataset
from catalog.db.sqltext import script, sql_type
from loaders import settings
from loaders.arrays.columns import is_list
from loaders.arrays.json_text import JSON
from loaders.arrays.names import JSON_FIELD, free_name, row_name
from loaders.arrays.regular import or_json
from loaders.arrays.widen import MARKERS, TEXT, is_scalar, widen
from loaders.errors import ShardcatError


class Schema:
    """Collects changes to the columns, then alters the table once."""

    def __init__(self, connection: Connection, dataset: Dataset) -> None:
        self._connection, self._dataset = connection, dataset
        self._worded: set[int] = set()
        """The columns that are known to hold text other than markers."""
        self._by_field = {(column.part, column.field): column for column in dataset.columns}
        self._before = {c.number: replace(c) for c in dataset.columns}

    def absorb(self, part: str, fields: dict[str, FieldIndex]) -> None:
        for field, found in fields.items():
            column = self._by_field.get((part, field)) or self._add(part, field, len(fields))
            if found.payload is not None and found.payload != column.payload:
                self._set_role(column, found.payload)
            if column.name in self._dataset.settings.files and column.kind and found.kind:
                column.kind = column.kind if column.kind == found.kind else MIXED
            column.kind = column.kind or found.kind
            column.big |= found.big
            column.varies |= len({column.type, found.type} - {pa.null()}) > 1
            if found.only_markers and column.bytes and is_scalar(column.type):
                continue
            if found.bytes and is_scalar(found.type) and self._has_only_markers(column):
                column.bytes = self._before.get(column.number, column).bytes = 0
            # The type that a file declares for no values holds only until some file has values.
            if bool(column.bytes) == bool(found.bytes):
                column.type = self._widened(column, found.type)
            elif found.bytes:
                column.type = found.type
            column.bytes += found.bytes
            if column.type == TEXT and found.bytes and not found.only_markers:
                self._worded.add(column.number)

    def _has_only_markers(self, column: Column) -> bool:
        """Whether it is text only for lack of a number beside its `n/a`."""
        settings, old = self._dataset.settings, self._before.get(column.number)
        is_read = column.part in ("", *settings.sidecars) and settings.options.edition >= 3
        if not is_read or column.type != TEXT or column.number in self._worded:
            return False
        if old is None or old.is_empty:
            return True
        words = f"FROM {self._dataset.table} WHERE NOT list_contains(?, {old.stored_as}) LIMIT 1"
        return (
            old.stored_type == TEXT
            and not self._connection.execute(words, [list(MARKERS)]).fetchall()
        )

    def _widened(self, column: Column, other: pa.DataType) -> pa.DataType:
        """An annotation's objects stay as written, however they fall into shards."""
        kinds, widest = (column.type, other), widen(column.type, other, column.big)
        is_result = column.part not in ("", *self._dataset.settings.sidecars)
        if JSON in kinds or (is_result and any(map(pa.types.is_nested, kinds))):
            widest = or_json(widest, kinds)
        return TEXT if widest is None else widest

    def _add(self, part: str, field: str, fields: int) -> Column:
        dataset = self._dataset
        settings.COLUMNS.check(
            len(dataset.columns) + 1, f"The count of columns in {dataset.name!r}"
        )
        taken = {column.name for column in dataset.columns}
        if not part:
            if (holder := self._by_field.get(("", JSON_FIELD + field))) and holder.name == field:
                # A tar's member takes its name back from a key of the JSON member.
                holder.name, holder.sql_name = row_name(holder.field, taken), ""
                taken = {column.name for column in dataset.columns}
            name = row_name(field, taken | dataset.settings.sidecars.keys())
            if field in dataset.settings.sidecars:
                raise _clash(dataset, field)
        else:
            alone = fields == 1 and not any(column.part == part for column in dataset.columns)
            is_sidecar = part in dataset.settings.sidecars
            name = field if not is_sidecar else part if alone else f"{part}_{field}"
            if name in taken or name == "sample_id":
                raise _clash(dataset, name)
        if part in ("", *dataset.settings.sidecars):
            rename = dataset.settings.rename
            if rename.get(name) in taken or (field in rename.values() and field in taken):
                raise renaming.taken(dataset, rename.get(name, field))
            name = rename.get(name, name)
        number = max((column.number for column in dataset.columns), default=0) + 1
        column = Column(number, name, "", part, field, None, "", pa.null(), False, 0)
        dataset.columns.append(column)
        self._by_field[part, field] = column
        return column

    def _set_role(self, column: Column, payload: bool) -> None:
        if column.payload is not None and column.name not in self._dataset.settings.payload:
            raise ShardcatError(
                f"Another build of {self._dataset.name!r} ran at the same time. Run this one again."
            )
        if payload != bool(column.payload):
            column.sql_name = ""
        column.payload = payload

    def apply(self) -> None:
        self._name_in_sql()
        connection, table, columns = self._connection, self._dataset.table, self._dataset.columns
        if columns and not self._before and not connection.sql(f"FROM {table} LIMIT 1").fetchall():
            # Each ALTER keeps a copy of the table's definition until the transaction ends.
            nulls = (f"NULL::{sql_type(c.stored_type)} AS {c.stored_as}" for c in columns)
            connection.execute(script("build/first_columns", table=table, columns=", ".join(nulls)))
            return
        alter = f"ALTER TABLE {table}"
        for column in columns:
            name, kind = column.stored_as, sql_type(column.stored_type)
            if column.number not in self._before:
                connection.execute(f"{alter} ADD COLUMN {name} {kind}")
                continue
            old = self._before[column.number]
            if bool(old.payload) != bool(column.payload):
                value = _length(name, old.stored_type)
            elif old.stored_type == column.stored_type:
                continue
            else:
                value = "NULL" if old.is_empty else _conformed(name, old.type, column.type)
            connection.execute(f"{alter} ALTER COLUMN {name} TYPE {kind} USING ({value})::{kind}")

    def _name_in_sql(self) -> None:
        columns = self._dataset.columns
        reserved = {*BUILT_IN, *(f"{c.name}_length".lower() for c in columns if c.payload)}
        taken = _AnyCase([*BUILT_IN, *(column.sql_name for column in columns)])
        for column in (column for column in columns if not column.sql_name):
            name = column.name.replace("\0", "\\0") or "unnamed"
            if column.payload:
                name = f"{name}_length"
            elif name.lower() in reserved:
                name = f"data_{name}"
            column.sql_name = free_name(name, taken)
            taken.add(column.sql_name)


def _length(value: str, kind: pa.DataType) -> str:
    """`types.lengths` in SQL, for a column that was blank until it became payload."""
    return f"len({value})" if is_list(kind) else f"strlen({value})" if kind == TEXT else "NULL"


def _conformed(value: str, old: pa.DataType, new: pa.DataType) -> str:
    """What `conform` does beyond a cast, in SQL."""
    if new == JSON:
        return f"to_json({value})"
    if new != TEXT:
        return value
    if pa.types.is_floating(old):
        return f"nullif({value}, 'nan')"
    return f"to_json({value})" if pa.types.is_nested(old) else value


class _AnyCase:
    """A set of names as SQL sees them."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = {name.lower() for name in names}

    def add(self, name: str) -> None:
        self._names.add(name.lower())

    def __contains__(self, name: object) -> bool:
        return str(name).lower() in self._names


def _clash(dataset: Dataset, name: str) -> ShardcatError:
    return ShardcatError(
        f"The dataset {dataset.name!r} already has a column {name!r}. "
        "Give the sidecar or annotation another name."
    )
