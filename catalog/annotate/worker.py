"""Annotate one shard. It touches no database, so it can run anywhere."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import pyarrow as pa

from catalog.annotate.annotators.base import Annotator
from catalog.annotate.compute import Computation, Computed, memory_of, raised
from catalog.annotate.identity import Digests, refuse_edits
from catalog.annotate.inputs import WHERE, Signatures, signatures, stem_of
from catalog.annotate.rejected import REJECTED
from catalog.annotate.reuse import Memory, hash_of
from catalog.annotate.watch import Watcher
from catalog.build.index_file import index_file
from catalog.build.scan import PartScan, Place, ShardScan
from catalog.jobs.pool import Team
from loaders import storage
from loaders.errors import ShardcatError, raise_if_machine
from loaders.formats.base import File, Options
from loaders.manifest.values import output_digests
from loaders.read.scan import Shard
from loaders.storage.atomic import locked, publish, syncing_early
from loaders.storage.paths import is_url
from loaders.storage.sealed import discard_if_damaged, seal


@dataclass(frozen=True)
class Job:
    run: str
    """Tells this run's function from one that an earlier run left in the process."""
    annotator: Annotator
    digests: Digests
    batch_size: int
    shard: Shard
    folder: Place
    inherited: str | None
    """Another folder whose results may be reused."""
    claims: Path
    """The folder for locks, which is on a disk even if `folder` is not."""
    payload: dict[str, bool]
    dependents: set[str]
    """The annotations that were computed from this one."""


_INPUTS = b"shardcat.inputs"
_made: dict[str, Watcher] = {}


def forget_function() -> None:
    _made.clear()


def annotate_shard(job: Job, team: Team | None = None) -> ShardScan:
    """Write the shard's sidecar, unless an interrupted run did, and index it."""
    with _claim(job, wait=True):
        place, warnings = _written(job, team)
    path, lookup = place.path, storage.Snapshot()
    default = False if job.annotator.IS_INDEXED else None
    with storage.reading(path, "arrow"), storage.open_local(path, lookup) as local:
        # An object is fetched once, for both of these.
        file = File(f"/dev/fd/{local.fileno()}" if is_url(path) else path, Options())
        index = index_file(file, "arrow", lambda field: job.payload.get(field, default))
        table = pa.ipc.open_stream(storage.map_file(file.path)).read_all()
        stamp = storage.stamp(path, lookup)
    file.layout.extra |= {"inputs": _inputs_of(table.schema), "outputs": output_digests(table)}
    if rejected := (table.schema.metadata or {}).get(REJECTED.encode()):
        file.layout.extra[REJECTED] = json.loads(rejected)
    part = PartScan(place, stamp, "arrow", file.layout, index)
    return ShardScan(
        job.shard.name, job.shard.rows, parts={job.annotator.name: part}, warnings=warnings
    )


def help_with(job: Job) -> bool:
    """Write the shard's sidecar for another run to index, unless some run has it or is at it."""
    with suppress(BlockingIOError), _claim(job, wait=False):
        is_new = not _exists(_place(job).path)
        _written(job)
        return is_new
    return False


def clear_claims(claims: Path) -> None:
    """Remove the lock files that killed processes left."""
    for file in claims.glob(".*.lock"):
        with suppress(OSError), locked(file, wait=False):
            pass


def preparing(claims: Path) -> AbstractContextManager[None]:
    with suppress(OSError):  # If nothing can be written here, writing the result will say so.
        claims.mkdir(parents=True, exist_ok=True)
    return _lock(claims, "all", wait=True)


def _claim(job: Job, wait: bool) -> AbstractContextManager[None]:
    return _lock(job.claims, job.shard.id, wait)


@contextmanager
def _lock(claims: Path, name: object, wait: bool) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(claims / f".{name}.lock", wait=wait))
        except BlockingIOError:
            raise
        except OSError:
            pass  # A node that writes to a bucket need not have the catalog's disk.
        yield


def _written(job: Job, team: Team | None = None) -> tuple[Place, list[str]]:
    """The result's place, with any warnings."""
    place, warnings = _place(job), []
    discard_if_damaged(place.path)
    if not _exists(place.path):
        work, memory = _in_ranges(job, team) if team else _computed(job), _memory(job)
        table = _with_notes(job, work.table(job.shard), work)
        if work.needed_plain_types:
            warnings.append(
                f"{job.shard.path} has irregular JSON that the function cannot take as written. "
                "It was called again with missing keys as null, and mixed values as floats or "
                "text. For the values as written, use only `to_pylist()` on such columns."
            )
        # A bucket has no locks. What another worker wrote meanwhile may be in the catalog by now.
        if is_url(place.path) and _exists((place := _place(job)).path):
            return place, warnings
        with (
            publish(place.path) as scratch,
            nullcontext() if is_url(place.path) else syncing_early(scratch),
        ):
            _write(table, job.shard.rows, str(scratch))
            seal(scratch)
            content_hash = hash_of(storage.map_file(str(scratch))) if memory else ""
        if memory:
            memory.save(work.noted, place.path, content_hash)
    return place, warnings


def _computed(job: Job, span: range | None = None) -> Computed:
    work = Computation(job.annotator, _watcher(job), job.shard, job.dependents)
    done = work.run(span or range(job.shard.rows), job.batch_size, _memory(job))
    if span:
        done.compact()
    return done


def _in_ranges(job: Job, team: Team) -> Computed:
    """The function gets the same batches as from one worker."""
    done, spans = Computed(), team.spans(job.shard.rows, job.shard.size, job.batch_size)
    for later in team.map(partial(_computed, job), spans):
        done.extend(later)
    return done


def _memory(job: Job) -> Memory | None:
    return memory_of(job.annotator, job.shard, (job.folder.path, job.inherited or job.folder.path))


def _write(table: pa.Table, rows: int, path: str) -> None:
    with pa.OSFile(path, "wb") as sink, pa.ipc.new_stream(sink, table.schema) as writer:
        if table.num_columns:
            writer.write_table(table.combine_chunks())
        else:  # --where chose no row. Only a batch keeps its length without columns.
            writer.write_batch(pa.record_batch({"": pa.nulls(rows)}).select([]))


def _place(job: Job) -> Place:
    """A result from the present inputs, or else a free name. Manifests may need the others."""
    now, folder = signatures(job.shard), job.folder
    declared = now.keys() & {WHERE, *(job.annotator.inputs or ())}
    stem = stem_of(job.shard)
    for number in count():
        name = f"{stem}-{number}.arrows" if number else f"{stem}.arrows"
        if not _exists(path := f"{folder.path}/{name}"):
            break
        try:
            with storage.open_file(path) as file:
                inputs = _inputs_of(pa.ipc.open_stream(file).schema)
        except (OSError, ValueError) as error:
            raise_if_machine(error, path)
            continue
        if inputs.items() <= now.items() and declared <= inputs.keys():
            break
    return Place(path, folder.root, f"{folder.relative}/{name}")


def _exists(path: str) -> bool:
    with storage.reading(path, "arrow"):
        return storage.is_file(path)


def _inputs_of(schema: pa.Schema) -> Signatures:
    """A file has its own record, since a run may be killed before the catalog hears of it."""
    return dict(json.loads((schema.metadata or {}).get(_INPUTS, "{}")))


def _watcher(job: Job) -> Watcher:
    if job.run not in _made:
        try:
            function = job.annotator.start()
        except ShardcatError:
            raise
        except Exception as error:
            raise ShardcatError(
                f"Setting up the {job.annotator.identity} {raised(error)}"
            ) from error
        refuse_edits(job.digests, job.annotator)
        _made[job.run] = Watcher(function, job.annotator.inputs is not None)
    _made[job.run].start_shard(signatures(job.shard))
    return _made[job.run]


def _with_notes(job: Job, table: pa.Table, work: Computed) -> pa.Table:
    read = {WHERE, *work.columns_read}
    inputs = {name: value for name, value in signatures(job.shard).items() if name in read}
    metadata = {_INPUTS: json.dumps(inputs)} if inputs else {}
    if record := work.rejected.record():
        metadata[REJECTED.encode()] = json.dumps(record)
    return table.replace_schema_metadata(metadata or None)
