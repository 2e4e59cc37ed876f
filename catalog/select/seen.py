"""`--after`: how often earlier runs saw each sample of this catalog."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from catalog.db import records
from catalog.db.connection import Connection, registered
from catalog.jobs.progress import log
from catalog.query.runs import Run
from loaders.arrays.columns import Array, Ints
from loaders.errors import listed
from loaders.manifest.header import ROW_MASK
from loaders.manifest.identity import identities
from loaders.order.seen import times_in_run
from loaders.order.state import cut_short
from loaders.storage.spill import long_zeros

_CHUNK_ROWS = 1 << 20


class Seen:
    """A count for each row of the shards that the runs read, found here by their identity."""

    def __init__(self, connection: Connection, runs: Sequence[Run]) -> None:
        ours, sizes, lost = records.load_identities(connection), dict[int, int](), set[str]()
        own_ids = []
        for manifest in (run.plan.manifest for run in runs):
            shards, selected = (
                identities(manifest.inventory),
                manifest.shards["selected"].to_numpy(),
            )
            own_ids.append(np.array([ours.get(shard, -1) for shard in shards]))
            used = [shards[at] for at in np.flatnonzero(selected)]
            sizes |= {ours[shard]: shard.rows for shard in used if shard in ours}
            lost |= {f"{shard.dataset}/{shard.shard}" for shard in used if shard not in ours}
        if lost:
            log.warning(
                "This catalog lacks shards that the earlier runs read, or has other versions of "
                "them: %s. If their rows are here under another name or version, they count as "
                "unseen.",
                listed(sorted(lost)),
            )
        rows = np.zeros(max(sizes, default=0) + 2, np.int64)
        rows[list(sizes)] = list(sizes.values())
        self._starts, self._is_read = np.cumsum(rows) - rows, rows > 0
        self._times = long_zeros(int(rows.sum()), np.uint32)
        for run, shard_ids in zip(runs, own_ids, strict=True):
            self._add(run, shard_ids)

    def _add(self, run: Run, shard_ids: Ints) -> None:
        manifest = run.plan.manifest
        for times in times_in_run(run.plan, run.epoch, run.step, cut_short(run.state)):
            end = 0
            for batch in manifest.batches():
                ids, own = batch["sample_id"].to_numpy(), times[end : (end := end + len(batch))]
                shards = shard_ids[manifest.shards_of(ids)]
                counts = (own > 0) & (shards >= 0)
                places = self._starts[shards[counts]] + (ids[counts] & ROW_MASK)
                np.add.at(self._times, places, own[counts].astype(np.uint32))

    def of(self, ids: Ints) -> Array:
        times = np.zeros(len(ids), np.uint32)
        for first in range(0, len(ids), _CHUNK_ROWS):
            some = ids[first : first + _CHUNK_ROWS]
            shards = np.minimum(some >> 32, len(self._starts) - 1)
            at = np.flatnonzero(self._is_read[shards])
            times[first + at] = self._times[self._starts[shards[at]] + (some[at] & ROW_MASK)]
        return times

    def store(self, connection: Connection, name: str) -> None:
        """As a temporary table of `sample_id` and `seen`, for the samples that were."""
        schema = pa.schema({"sample_id": pa.int64(), "seen": pa.int64()})

        def batches() -> Iterator[pa.RecordBatch]:
            for first in range(0, len(self._times), _CHUNK_ROWS):
                places = first + np.flatnonzero(self._times[first : first + _CHUNK_ROWS])
                shards = self._starts.searchsorted(places, "right") - 1
                ids = shards << 32 | places - self._starts[shards]
                yield pa.record_batch([ids, self._times[places].astype(np.int64)], schema=schema)

        with registered(connection, "@seen", pa.RecordBatchReader.from_batches(schema, batches())):
            connection.execute(f'CREATE TEMP TABLE {name} AS FROM "@seen"')
