"""Each row's side, kept in the catalog apart from the annotation that shows it.

So a new version of the annotation, a killed update and a move of its files all leave the history
alone. Marks are committed as they come, and sides are then given out in one transaction.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import pyarrow as pa

from catalog.annotate.inputs import state_of
from catalog.annotate.split.marks import as_text, can_mark, mark_of, marks_of
from catalog.db import keys, locks, records, views
from catalog.db.connection import (
    Connection,
    open_catalog,
    registered,
    require_version,
    transaction,
)
from catalog.db.locks import CatalogFile
from catalog.db.records import EXCLUDED, TRAIN, Dataset
from catalog.db.sqltext import literal, quoted, script
from catalog.jobs.cluster import Cluster
from catalog.jobs.pool import choose_workers, map_shards
from loaders import storage
from loaders.arrays.columns import Ints
from loaders.errors import ShardcatError
from loaders.manifest.header import ROW_MASK
from loaders.progress import log, progress_bar
from loaders.read.scan import Shard
from loaders.storage.scratch import long_zeros
from loaders.units import plural

_ROWS_AT_ONCE = 1 << 20
_SECONDS_AT_ONCE = 30


@dataclass(frozen=True)
class History:
    """Of one split of some datasets."""

    db: CatalogFile
    part: str
    shares: Mapping[str, float]
    by: str | None
    """The column that makes the groups, as SQL names it."""
    sources: Mapping[str, str]
    """For each dataset: the column that `by` shows, as rows name it. '' if there is none."""

    @property
    def rule(self) -> str:
        shares = ", ".join(f"{side}={share!r}" for side, share in self.shares.items())
        return f"split into {shares}" + (f" by {self.by.lower()}" if self.by else "")

    def state(self, shards_of: Callable[[str], Iterable[Shard]]) -> str:
        """It changes whenever a row comes or goes, or its group changes."""
        each = [(name, state_of(shards_of(name), by)) for name, by in self.sources.items()]
        return storage.digest(each)[:12]

    def settle(self, state: str, shards: list[Shard], workers: Cluster | int | None) -> None:
        """Give sides to these shards, which are all that the datasets have in this `state`."""
        with locks.claim(self.db, f"the split {self.part!r}"):
            with transaction(self.db) as connection:
                # Sides that were given by another rule went with their annotation.
                self._forget_other_rules(connection)
                latest = f"SELECT arg_max(state, round) FROM _index.rounds WHERE {self._mine}"
                states = connection.sql(f"{latest} GROUP BY dataset").fetchall()
                if states == [(state,)] * len(self.sources):
                    return
                datasets = records.load_datasets(connection, self.db)
                keys.record(connection, datasets.values())
                unread = self._mark_by_keys(connection, datasets, shards)
            self._mark_by_values(unread, workers)
            with transaction(self.db) as connection:
                new, lost = self._give_sides(connection, state)
        if new and lost and unread:
            log.warning(
                "%s that %r held out came back in no shard with the same values. An edited row is "
                "a new row, which only its group can keep on its side.",
                *(plural(lost, "row"), self.part),
            )

    def look_up(self, shards: list[Shard]) -> Callable[[Ints], pa.Array]:
        """A function from sample ids of these shards, which are settled, to their sides."""
        names, ids = [TRAIN, EXCLUDED, *self.shares], [shard.id for shard in shards]
        ends = np.cumsum([shard.rows for shard in shards])
        starts = np.zeros(max(ids) + 1, np.int64)
        starts[ids] = ends - [shard.rows for shard in shards]
        codes = long_zeros(int(ends[-1]), np.min_scalar_type(len(names)))
        held_out = (
            f"SELECT sample_id, list_position([{', '.join(map(literal, names))}], side) - 1 "
            f"FROM _index.sides WHERE {self._mine} AND side != {literal(TRAIN)} "
            f"AND sample_id >> 32 IN (SELECT unnest({ids}))"
        )

        def places(samples: Ints) -> Ints:
            return np.asarray(starts[samples >> 32] + (samples & ROW_MASK))

        with open_catalog(self.db) as connection:
            for batch in connection.sql(held_out).to_arrow_reader(_ROWS_AT_ONCE):
                codes[places(batch[0].to_numpy())] = batch[1].to_numpy()
        return lambda samples: pa.array(names).take(codes[places(samples)])

    @property
    def _names(self) -> str:
        return f"[{', '.join(map(literal, self.sources))}]"

    @property
    def _mine(self) -> str:
        return f"part = {literal(self.part)} AND dataset IN {self._names}"

    def _forget_other_rules(self, connection: Connection) -> None:
        others = f"SELECT dataset FROM _index.rounds WHERE {self._mine} AND rule != ?"
        for (name,) in set(connection.execute(others, [self.rule]).fetchall()):
            for table in "sides", "marks", "rounds":
                delete = f"DELETE FROM _index.{table} WHERE dataset = ? AND part = ?"
                connection.execute(delete, [name, self.part])

    def _mark_by_keys(
        self, connection: Connection, datasets: dict[str, Dataset], shards: list[Shard]
    ) -> list[Shard]:
        """Mark the new shards whose values are not needed. Returns the other new shards."""
        marked = " UNION ".join(
            f"SELECT sample_id >> 32 FROM _index.{table} WHERE {self._mine}"
            for table in ("sides", "marks")
        )
        done, unread = {shard_id for (shard_id,) in connection.sql(marked).fetchall()}, []
        for name, source in self.sources.items():
            dataset, column = datasets[name], views.find(datasets[name], source)
            # A value that the row itself has leads back to its side. A computed one may change.
            is_computed = column is not None and column in dataset.columns and bool(column.part)
            new = [s for s in shards if s.dataset.name == name and s.id not in done]
            read = {s.id for s in new if (is_computed or not self.by) and can_mark(s)}
            unread += [shard for shard in new if shard.id in read]
            if rest := [shard.id for shard in new if shard.id not in read]:
                mark = mark_of(f"coalesce(r.file_key, {keys.OF_SHARD_ROW}, r.draw_key::VARCHAR)")
                connection.execute(
                    f"INSERT INTO _index.marks SELECT ?, ?, sample_id, {mark} "
                    f"FROM {dataset.table} r LEFT JOIN _index.shard_keys s USING (shard_id) "
                    "WHERE shard_id IN (SELECT unnest(?))",
                    [name, self.part, rest],
                )
        return unread

    def _mark_by_values(self, shards: list[Shard], workers: Cluster | int | None) -> None:
        count = choose_workers(workers, len(shards), sum(shard.size for shard in shards))
        pending: dict[str, list[pa.Table]] = {}
        rows, due = 0, time.monotonic() + _SECONDS_AT_ONCE
        with (
            closing(map_shards(marks_of, shards, count)) as results,
            progress_bar("Reading rows to split", len(shards)) as step,
        ):
            for shard, marks in zip(shards, results, strict=True):
                pending.setdefault(shard.dataset.name, []).append(marks)
                rows += marks.num_rows
                if shard is shards[-1] or rows > 8 * _ROWS_AT_ONCE or time.monotonic() > due:
                    self._save_marks(pending)
                    pending, rows, due = {}, 0, time.monotonic() + _SECONDS_AT_ONCE
                step()

    def _save_marks(self, marks: Mapping[str, list[pa.Table]]) -> None:
        insert = "INSERT INTO _index.marks SELECT ?, ?, sample_id, mark FROM new_rows"
        with transaction(self.db) as connection:
            for name, tables in marks.items():
                with registered(connection, "new_rows", pa.concat_tables(tables)):
                    connection.execute(insert, [name, self.part])

    def _give_sides(self, connection: Connection, state: str) -> tuple[int, int]:
        """Returns how many rows are new, and how many held-out rows are gone."""
        datasets = records.load_datasets(connection, self.db)

        def shards_of(name: str) -> list[Shard]:
            return records.filled_shards(connection, records.dataset_named(datasets, self.db, name))

        if self.state(shards_of) != state:  # Sides are for good, so no half-made group may count.
            raise ShardcatError(
                f"Another command has changed the rows of {self.part!r}. Run this one again."
            )
        label = as_text(f"v.{quoted(self.by)}") if self.by else "NULL::VARCHAR"
        rows = " UNION ALL ".join(
            f"SELECT sample_id, {label} AS label FROM by_dataset.{quoted(name)} v"
            for name in self.sources
        )
        ends = zip(self.shares, accumulate(self.shares.values()), strict=True)
        cases = (f"WHEN number < '{end!r}'::DOUBLE THEN {literal(side)}" for side, end in ends)
        part, draw = literal(self.part), f"CASE {' '.join(cases)} ELSE {literal(TRAIN)} END"
        settle = script("split/settle", part=part, mine=self._mine, rows=rows, draw=draw)
        new, lost = connection.execute(settle).fetchall()[0]
        facts = {"rule": literal(self.rule), "state": literal(state)}
        connection.execute(script("split/new_round", names=self._names, part=part, **facts))
        require_version(connection, 3)  # An earlier release would train on excluded rows.
        return new, lost
