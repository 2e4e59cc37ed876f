"""`--join`: the other columns of a file's row with the same key, or nulls."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import pyarrow as pa

from catalog.annotate.annotators.base import Annotator, BatchFunction, Scope
from catalog.annotate.keys import KeyIndex, has_lost_digits, spelled
from catalog.annotate.typed import as_type, dataset_types
from catalog.db.keys import KEY
from catalog.db.records import Call
from catalog.options import PATH, TEXT, Option
from catalog.query.attach import read_table
from catalog.query.given_samples import by_sample_id
from loaders import formats, storage
from loaders.arrays.columns import is_text
from loaders.errors import ShardcatError, listed, unknown
from loaders.formats.compression import split_name

_ROWS_AT_ONCE = 16_384


@dataclass
class Join(Annotator):
    join: Annotated[
        str,
        Option(
            PATH,
            "Add the other columns of this Parquet, CSV, TSV or JSONL file, which is held in "
            "memory. Rows with no match get NULL, and a file that matches no row is refused.",
        ),
    ]
    on: Annotated[
        str,
        Option(
            TEXT,
            "For --join: the column to match, or COL=FILE_COL. Numbers match by value, as 17 and "
            "17.0 do, and text as it is written. Keys must be unique in the file.",
            "KEY",
        ),
    ]

    DEFINITION = 2
    IN_PROCESS = TAKES_PATHS = READS_MORE = True
    NULL_WARNING = "The file has no value for %s; they hold NULL."

    def __post_init__(self) -> None:
        self._path = path = os.path.abspath(self.join)
        if not os.path.isfile(path):
            raise ShardcatError(f"There is no file {path} to join. Check the path.")
        column, _, key = self.on.partition("=")
        self.name, self.prefix, self.inputs = self.as_ or split_name(path)[0], self.as_, [column]
        self.identity = f"join on {self.on} with {storage.stamp(path).hash}"
        self._column, self._key = column, key or column
        self._is_by_key = False
        if column == KEY:  # Unless the dataset has such a column, which `bind` finds.
            self.inputs = []

    def bind(self, scope: Scope) -> None:
        if self._column == KEY and any(
            c.name == KEY for s in scope.shards[:1] for c in s.dataset.columns
        ):
            self.inputs = [KEY]
        elif self._column == KEY:  # Only SQL has it, so the file's keys are turned into ids.
            self._column, self._is_by_key = "sample_id", True
        self._edition = max((shard.dataset.options.edition for shard in scope.shards), default=2)
        self._type = dataset_types(scope.shards, [self._column])[self._column]
        columns = (column for shard in scope.shards[:1] for column in shard.dataset.columns)
        if any(column.name == self._column and column.home for column in columns):
            self._type = pa.large_string()  # The column gives its paths.

    def continues(self, before: Call) -> bool:
        """The first definition compared keys as Python prints them, which suits some types."""
        kinds = {self._type, self._table[self._key].type}
        are_plain = all(is_text(kind) or pa.types.is_integer(kind) for kind in kinds)
        return super().continues(before) or are_plain or len(kinds) == 1

    def prepare(self, scope: Scope, folder: str) -> None:
        """Read the dataset's keys as far as the first that matches."""
        self.bind(scope)
        if self._column == "sample_id":
            dataset = scope.datasets[scope.shards[0].dataset.name]
            given = self._table, self._key, self._is_by_key, self._path
            self._table = by_sample_id(scope.db, dataset, *given)
        ours: list[object] = []
        for shard in scope.shards:
            for batch in shard.with_paths().batches([self._column], _ROWS_AT_ONCE):
                if self._rows_for(batch).null_count < len(batch):
                    return
                ours = ours or batch[self._column].drop_null()[:3].to_pylist()
        theirs = self._keys.drop_null()[:3].to_pylist()
        raise ShardcatError(
            f"No row matches {self._path}. Its {self._key!r} has {_examples(theirs)}, and the "
            f"dataset's {self._column!r} has {_examples(ours)}. Check --on, or make a column of "
            "matching keys with --sql."
        )

    def batch_rows(self) -> int:
        return _ROWS_AT_ONCE

    def start(self) -> BatchFunction:
        others = self._table.drop_columns([self._key])
        return lambda batch: others.take(self._rows_for(batch))

    def _rows_for(self, batch: pa.RecordBatch) -> pa.Array:
        keys = as_type(batch[self._column], self._type)
        self._check_exact(keys, self._keys.type, f"The dataset's {self._column!r}")
        return self._index.rows_of(spelled(keys, self._keys.type))

    @cached_property
    def _table(self) -> pa.Table:
        path, key = self._path, self._key
        table = read_table(path, formats.detect(path), self._edition)
        if key not in table.schema.names:
            raise unknown("column", key, path, table.schema.names)
        if table.num_columns == 1:
            raise ShardcatError(f"{path} has no column besides {key!r}. There is nothing to join.")
        return table

    @cached_property
    def _keys(self) -> pa.Array:
        keys, format_name = self._table[self._key], formats.detect(self._path)
        if format_name in ("csv", "tsv") and is_text(self._type) and not is_text(keys.type):
            # Such a file cannot say whether its 1.10 is a number or a name. The dataset does.
            keys = read_table(self._path, format_name, self._edition, text=[self._key])[self._key]
        return as_type(keys.combine_chunks(), pa.null())

    @cached_property
    def _index(self) -> KeyIndex:
        self._check_exact(self._keys, self._type, f"In {self._path}, {self._key!r}")
        index = KeyIndex(spelled(self._keys, self._type))
        if rows := index.repeated():
            raise ShardcatError(
                f"{self._path} has the {self._key} {self._keys[rows[0]].as_py()!r} in rows "
                f"{rows[0] + 1:,} and {rows[1] + 1:,}. Keep one row for each key."
            )
        return index

    @staticmethod
    def _check_exact(keys: pa.Array, other: pa.DataType, whose: str) -> None:
        if not pa.types.is_floating(other) and has_lost_digits(keys):
            raise ShardcatError(
                f"{whose} has floats that are too large to keep all their digits, so they could "
                "match the wrong rows. Write those keys again, as integers or text."
            )


def _examples(keys: list[object]) -> str:
    return listed(repr(key)[:60] for key in keys) or "no value"
