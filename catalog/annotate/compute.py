"""A shard's results: the function's for rows with new inputs, and the earlier ones for the rest."""

import os
import traceback
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from catalog.annotate.annotators.base import Annotator
from catalog.annotate.rejected import Results, ShardCount
from catalog.annotate.results import named_columns, one_table
from catalog.annotate.reuse import Inputs, Memory, Noted, Read, sure_read
from catalog.annotate.watch import Watcher
from loaders.arrays.columns import Array, Ints
from loaders.arrays.subset import taken_as_is
from loaders.errors import RowError, ShardcatError
from loaders.manifest.header import INFERRED, ROW_MASK
from loaders.read.scan import Shard

_TRIAL_ROWS = 8


@dataclass
class Computed:
    """The results for a range of a shard's rows, batch by batch."""

    rows: list[Ints] = field(default_factory=list)
    results: list[dict[str, pa.Array]] = field(default_factory=list)
    reused: list[dict[str, pa.Array]] = field(default_factory=list)
    """Those of `results` that an earlier run computed."""
    rejected: ShardCount = field(default_factory=ShardCount)
    columns_read: set[str] = field(default_factory=set)
    needed_plain_types: bool = False
    noted: list[Noted] = field(default_factory=list)

    def extend(self, later: "Computed") -> None:
        self.rows += later.rows
        self.results += later.results
        self.reused += later.reused
        self.rejected.extend(later.rejected)
        self.columns_read |= later.columns_read
        self.needed_plain_types |= later.needed_plain_types
        self.noted += later.noted

    def compact(self) -> None:
        """Before it is pickled, which takes all the buffers that a slice looks into."""
        for columns in self.results:
            columns |= {name: pa.concat_arrays([array]) for name, array in columns.items()}

    def table(self, shard: Shard) -> pa.Table:
        """With a row for each of the shard's, and nulls in those that are bad or not chosen."""
        if not self.results:
            return pa.table({})
        for columns in self.reused if len(self.reused) < len(self.results) else ():
            # The type that earlier results had must not widen that of the new ones.
            columns |= {n: pa.nulls(len(c)) for n, c in columns.items() if c.null_count == len(c)}
        try:
            table = one_table(self.results)
        except ShardcatError as error:
            raise ShardcatError(f"{shard.path}: {error}") from None
        if np.array_equal(rows := np.concatenate(self.rows), np.arange(shard.rows)):
            return table
        places = np.full(shard.rows, -1)
        places[rows] = np.arange(len(table))
        return table.take(pa.array(places, mask=places < 0))


def memory_of(annotator: Annotator, shard: Shard, folders: tuple[str, str]) -> Memory | None:
    """`folders` are those of the new results and of the earlier ones."""
    if not annotator.reuses_rows:
        return None
    salt = ",".join(sorted(_present(annotator, shard)))
    return Memory(shard, *folders, annotator.inputs is not None, salt)


def _present(annotator: Annotator, shard: Shard) -> set[str]:
    return {column.name for column in shard.dataset.columns} & set(annotator.OPTIONAL)


class Computation:
    def __init__(
        self, annotator: Annotator, watcher: Watcher, shard: Shard, dependents: Collection[str]
    ) -> None:
        self._annotator, self._watcher = annotator, watcher
        self._shard = shard.with_paths() if annotator.TAKES_PATHS else shard
        self._present = _present(annotator, shard)
        # These never count as read, or the two annotations would make each other stale for ever.
        self._downstream = {c.name for c in shard.dataset.columns if c.part in dependents}
        self._done = Computed()

    def run(self, span: range, batch_size: int, memory: Memory | None) -> Computed:
        shard, annotator, watcher, done = self._shard, self._annotator, self._watcher, self._done
        notes = {"folder": os.path.dirname(shard.path), "shard": shard.name}
        for batch in shard.batches(annotator.inputs, batch_size, annotator.SPANS_AS, span):
            rows = batch["sample_id"].to_numpy() & ROW_MASK
            if memory:
                self._add(memory, batch.replace_schema_metadata(notes), rows)
            else:
                self._call(batch.replace_schema_metadata(notes), rows)
        done.columns_read = {*watcher.named, *(annotator.inputs or ())}
        if watcher.read_all:
            done.columns_read |= {c.name for c in shard.dataset.columns} - self._downstream
        if memory:
            done.columns_read |= memory.columns_read
            done.noted.append(memory.noted(span))
        done.needed_plain_types = watcher.needed_plain_types
        return done

    def _add(self, memory: Memory, batch: pa.RecordBatch, rows: Ints) -> None:
        inputs, watcher = memory.inputs(batch), self._watcher
        found, is_done = memory.find(inputs, rows), np.zeros(len(rows), bool)
        if memory.hangs_on_ids and (found >= 0).any():
            if watcher.reads_ids is None:  # A trial on a few of those rows will tell.
                is_done = found < 0
                is_done[np.flatnonzero(found >= 0)[:_TRIAL_ROWS]] = True
                trial = self._compute(inputs, batch, rows, np.flatnonzero(is_done), True)
                found = memory.find(inputs, rows, only_sure=bool(watcher.reads_ids))
                memory.note(*trial)
            elif watcher.reads_ids:
                found = memory.find(inputs, rows, only_sure=True)
        if len(missing := np.flatnonzero((found < 0) & ~is_done)):
            memory.note(*self._compute(inputs, batch, rows, missing))
        if (is_kept := (found >= 0) & ~is_done).any():
            self._done.reused.append(memory.results(found[is_kept]))
            self._done.results.append(self._done.reused[-1])
            self._done.rows.append(rows[is_kept])

    def _compute(
        self, inputs: Inputs, batch: pa.RecordBatch, rows: Ints, some: Ints, watch: bool = False
    ) -> tuple[Read, Ints, Array]:
        """Calls the function on some of a batch. Gives what it read, their rows and digests."""
        part = batch if len(some) == len(batch) else taken_as_is(batch, some)
        result, read = self._call(part, rows[some], watch), self._last_read(batch)
        digests = inputs.digests(read)[some]
        if isinstance(result, Results):  # Rejected rows are tried again, so that they are counted.
            digests[next(iter(result.values())).is_null().to_numpy(zero_copy_only=False)] = 0
        return read, rows[some], digests

    def _last_read(self, batch: pa.RecordBatch) -> Read:
        watcher, offered = self._watcher, set(batch.schema.names)
        if self._annotator.inputs is not None:
            return sure_read(self._annotator.inputs)
        if not watcher.was_watched:
            return Read(tuple(sorted(offered - {"sample_id"})), False)
        return sure_read(
            watcher.named | (offered - self._downstream if watcher.read_all else set())
        )

    def _call(self, batch: pa.RecordBatch, rows: Ints, watch: bool = False) -> object:
        where = f"{self._shard.path} rows {rows[0]:,} to {rows[-1]:,}"
        try:
            result = self._watcher(batch, watch)
            self._done.rejected.add(result)
            made = named_columns(result, self._annotator.prefix, batch.num_rows)
            columns = {name: c for name, c in made.items() if name not in self._present}
            _check_names(columns, self._shard, batch)
        except ShardcatError as error:
            raise type(error)(f"{where}: {error}") from error
        except Exception as error:
            raise RowError(f"{where}: the {self._annotator.identity} {raised(error)}") from error
        self._done.rows.append(rows)
        self._done.results.append(columns)
        return result


def _check_names(names: Iterable[str], shard: Shard, batch: pa.RecordBatch) -> None:
    taken = {*batch.schema.names, *(column.name for column in shard.dataset.columns)}
    taken -= {column.name for column in shard.dataset.columns if column.part == INFERRED}
    for name in taken.intersection(names):
        raise ShardcatError(
            f"the dataset {shard.dataset.name!r} already has a column {name!r}. "
            "Name the annotation with --as."
        )


def raised(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"raised {type(error).__name__}: {error} (at {frame.filename}:{frame.lineno}). "
        "Mend it and run the command again; finished shards are kept."
    )
