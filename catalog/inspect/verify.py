"""`catalog verify`: are the files still the ones indexed, and does every row decode?"""

import os
from dataclasses import dataclass, field
from functools import partial
from itertools import compress

import numpy as np
import pyarrow as pa

from catalog.jobs.cluster import Cluster
from catalog.jobs.pool import choose_workers, map_shards
from catalog.jobs.progress import progress_bar
from loaders.arrays.columns import Ints, is_list, is_text
from loaders.arrays.to_python import plain_value
from loaders.errors import RowError, ShardcatError, reason
from loaders.manifest.file import Manifest
from loaders.manifest.header import ROW_MASK
from loaders.media.sniff import are_images, may_be_image
from loaders.read.sequential import Shard, shards_in
from loaders.storage.cache import Cache

_BATCH_ROWS = 256


@dataclass
class VerifyReport:
    shards: int = 0
    rows: int = 0
    """Rows decoded, which only a deep check does."""
    problems: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems


Task = tuple[Shard, Ints | None]


def manifest_tasks(manifest: Manifest, deep: bool) -> list[Task]:
    """The shards that a manifest reads, and for a deep check its rows in each."""
    uses = manifest.shards["selected"].to_numpy() + manifest.shards["referenced"].to_numpy()
    shards = list(compress(shards_in(manifest), uses))
    if not deep:
        return [(shard, None) for shard in shards]
    columns = (
        manifest.table()[name].combine_chunks() for name in ("sample_id", *manifest.header.refs)
    )
    flat = (column.flatten() if is_list(column.type) else column for column in columns)
    ids = np.unique(np.concatenate([column.drop_null().to_numpy() for column in flat]))
    spans = (ids.searchsorted([shard.id << 32, shard.id + 1 << 32]) for shard in shards)
    return [(shard, ids[a:b] & ROW_MASK) for shard, (a, b) in zip(shards, spans, strict=True)]


def verify(tasks: list[Task], deep: bool, workers: Cluster | int | None) -> VerifyReport:
    size = sum(shard.entries[""].stamp.size for shard, _ in tasks)
    count = choose_workers(workers, len(tasks), size if deep else size // 20)
    report = VerifyReport(len(tasks))
    with progress_bar("Verifying", len(tasks)) as step:
        for rows, problems in map_shards(partial(_verify_shard, deep), tasks, count):
            report.rows += rows
            report.problems += problems
            step()
    return report


def _verify_shard(deep: bool, task: Task) -> tuple[int, list[str]]:
    shard, chosen = task
    problems: list[str] = []
    for entry in shard.entries.values():
        try:
            entry.check(Cache(), trust_time=False)
        except ShardcatError as error:
            problems.append(str(error))
    if problems or not deep:
        return 0, problems
    wanted, rows = np.full(shard.rows, chosen is None), 0
    if chosen is not None:
        wanted[chosen] = True

    def bad_row(row: int, error: RowError) -> None:
        if wanted[row]:
            problems.append(str(error))

    try:
        for batch in shard.batches(None, _BATCH_ROWS, bad_row):
            if chosen is not None:
                batch = batch.filter(wanted[batch["sample_id"].to_numpy() & ROW_MASK])
            rows += batch.num_rows
            problems += _check_text(shard, batch) or _decode_images(shard, batch)
    except ShardcatError as error:
        problems.append(str(error))
    return rows, problems


def _check_text(shard: Shard, batch: pa.RecordBatch) -> list[str]:
    """Arrow maps text without looking at it, so damage shows only in a full validation."""
    problems = []
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if is_text(column.type):
            try:
                column.validate(full=True)
            except pa.ArrowException as error:
                first = batch["sample_id"][0].as_py() & ROW_MASK
                problems.append(
                    f"{shard.path} has damaged text in {name!r}, at or after row {first:,}: "
                    f"{reason(error)}. Repair or replace the file."
                )
    return problems


def _decode_images(shard: Shard, batch: pa.RecordBatch) -> list[str]:
    from loaders.media.images import Decoder

    kinds = {column.name: column.kind for column in shard.dataset.columns}
    decoder, folder, problems = Decoder("tensor"), os.path.dirname(shard.path), []
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if not may_be_image(column.type):
            continue
        values = [plain_value(value) for value in column]
        kind = kinds.get(name, "image?")
        if kind != "image" and not (kind == "image?" and are_images(values)):
            continue
        for sample, value in zip(batch["sample_id"].to_pylist(), values, strict=True):
            try:
                decoder.decode([value], lambda _: folder)
            except RowError as error:
                where = f"{shard.entries[''].where(sample & ROW_MASK)} (sample_id {sample})"
                problems.append(f"{where}: {reason(error)}. Repair it, or leave it out.")
    return problems
