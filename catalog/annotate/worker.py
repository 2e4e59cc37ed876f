"""Annotate one shard. It touches no database, so it can run anywhere."""

import os
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from catalog.annotate.annotators.base import Annotator, BatchFunction
from catalog.annotate.results import named_columns, one_table
from catalog.build.index_file import index_file
from catalog.build.scan import PartScan, Place, ShardScan
from loaders import storage
from loaders.errors import RowError, ShardcatError
from loaders.formats.base import File, Options
from loaders.read.sequential import Shard
from loaders.storage.atomic import publish


@dataclass(frozen=True)
class Job:
    run: str
    """Tells this run's function from one that an earlier run left in the process."""
    annotator: Annotator
    batch_size: int
    shard: Shard
    place: Place
    payload: dict[str, bool]


_made: dict[str, BatchFunction] = {}


def forget_function() -> None:
    _made.clear()


def annotate_shard(job: Job) -> ShardScan:
    """Write the shard's sidecar, unless an interrupted run did, and index it."""
    path = job.place.path
    if not os.path.exists(path):
        table = _compute(job)
        with (
            publish(Path(path)) as scratch,
            pa.OSFile(str(scratch), "wb") as sink,
            pa.ipc.new_stream(sink, table.schema) as writer,
        ):
            writer.write_table(table.combine_chunks())
    file = File(path, Options())
    index = index_file(file, "arrow", job.payload.get)
    part = PartScan(job.place, storage.stamp(path), "arrow", file.layout, index)
    return ShardScan(job.shard.name, job.shard.rows, parts={job.annotator.name: part})


def _compute(job: Job) -> pa.Table:
    shard, results, row = job.shard, [], 0
    if job.run not in _made:
        try:
            _made[job.run] = job.annotator.start()
        except ShardcatError:
            raise
        except Exception as error:
            raise ShardcatError(
                f"Setting up the {job.annotator.identity} {_raised(error)}"
            ) from error
    notes = {"folder": os.path.dirname(shard.path), "shard": shard.name}
    for batch in shard.batches(job.annotator.inputs, job.batch_size):
        where = f"{shard.path} rows {row:,} to {row + batch.num_rows - 1:,}"
        try:
            result = _made[job.run](batch.replace_schema_metadata(notes))
            results.append(named_columns(result, job.annotator.prefix, batch.num_rows))
            _check_names(results[-1], shard, batch)
        except ShardcatError as error:
            raise type(error)(f"{where}: {error}") from error
        except Exception as error:
            raise RowError(f"{where}: the {job.annotator.identity} {_raised(error)}") from error
        row += batch.num_rows
    try:
        return one_table(results)
    except ShardcatError as error:
        raise ShardcatError(f"{shard.path}: {error}") from None


def _check_names(names: Iterable[str], shard: Shard, batch: pa.RecordBatch) -> None:
    taken = {*batch.schema.names, *(column.name for column in shard.dataset.columns)}
    for name in taken.intersection(names):
        raise ShardcatError(
            f"the dataset {shard.dataset.name!r} already has a column {name!r}. "
            "Name the annotation with --as."
        )


def _raised(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"raised {type(error).__name__}: {error} (at {frame.filename}:{frame.lineno}). "
        "Mend it and run the command again; finished shards are kept."
    )
