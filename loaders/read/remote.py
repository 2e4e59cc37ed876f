"""Fetch records from remote shards, transferring little more than their own bytes.

Where a manifest takes most of a shard and the machine's cache has room, the shard is kept there in
segments, for other ranks and later epochs. Other records come as ranges, neighbours together.
A Loader does this work ahead of time, in `loaders/feed/prefetch.py`. The rest is done on demand.
"""

import errno
import heapq
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from loaders import storage
from loaders.arrays.columns import Array, Columns, Ints
from loaders.formats.base import record_batch
from loaders.manifest.file import Locations
from loaders.read.requests import LARGEST_REQUEST, Range, Requests, Wants, segments_under, wants_of
from loaders.read.source import Context, Request
from loaders.storage import objects
from loaders.storage.stores import Version

_JOBS_AT_ONCE = 16
_RANGES_TOGETHER = 32
_DENSE_SHARE = 0.5
_KEPT_SEGMENT = 1 << 20
_PASSING_SEGMENT = 256 << 10
_LEAST_OWN_SHARE = 0.6

Arrivals: TypeAlias = list[tuple[int, Range, bytes]]
"""Records, each with the turn at which it is wanted."""


@dataclass(frozen=True, slots=True)
class Job:
    """Requests that one thread makes at once."""

    turn: int
    requests: int
    run: Callable[[], Arrivals]


@dataclass(slots=True)
class Fetched:
    """What was done ahead for one step. It goes with the step to whoever makes the batch."""

    records: dict[Range, bytes] = field(default_factory=dict)
    checked: set[int] = field(default_factory=set)
    """Kept files that are as they were indexed, and whose segments were put in the cache."""
    cache_misses: int = 0


_fetched: ContextVar[Fetched] = ContextVar("fetched")


@contextmanager
def at_hand(context: Context, fetched: Sequence[Fetched]) -> Iterator[int]:
    """Within the block, this thread's reads use what was fetched. Gives its size."""
    joined = Fetched()
    for part in fetched:
        joined.records |= part.records
        joined.checked |= part.checked
        context.cache_misses += part.cache_misses
    token = _fetched.set(joined)
    try:
        yield sum(map(len, joined.records.values()))
    finally:
        _fetched.reset(token)


class RemoteRecords:
    """The source of records that lie in objects, at an offset that the manifest gives."""

    @staticmethod
    def serves(request: Request) -> bool:
        return request.remote and not request.cached

    def __init__(self, context: Context, request: Request) -> None:
        self._files, self._request, self.spans = context.files, request, RemoteSpans(context)

    def fetch(self, files: Ints, at: Locations) -> Columns:
        records = self.spans.read(files, *self._files.spans(files, at))
        return self._request.parsed(records, self._files.each_file(files))


class RemoteSpans:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._versions: dict[int, Version] = {}
        file_table = context.files
        is_dense = file_table.uses >= _DENSE_SHARE * np.maximum(file_table.rows, 1)
        self.dense = file_table.remote & ~file_table.cached & is_dense
        self.dense_bytes = int(file_table.sizes[self.dense].sum())

    def are_kept(self, files: Ints) -> Array:
        """Which of these files are read from the cache."""
        has_room = bool(self.dense_bytes) and self.dense_bytes <= self._context.cache.limit
        return self.dense[files] & has_room

    def checked(self, files: Ints) -> set[int]:
        """Those of these files that have proved to be the ones indexed."""
        return {index for index in files.tolist() if index in self._versions}

    def read(self, files: Ints, starts: Ints, ends: Ints) -> list[bytes]:
        ahead = _fetched.get(None) or Fetched()
        rows: list[Range] = list(zip(files.tolist(), starts.tolist(), ends.tolist(), strict=True))
        found = {row: ahead.records[row] for row in rows if row in ahead.records}
        wants = wants_of(files, starts, ends)[[row not in found for row in rows]]
        if len(wants):
            is_kept = self.are_kept(wants[:, 0])
            is_late = ~is_kept | np.isin(wants[:, 0], list(ahead.checked), invert=True)
            arrivals = _run(list(self.jobs(wants[is_late], 1)[0])) if is_late.any() else []
            arrivals += self._from_segments(wants[is_kept], _KEPT_SEGMENT)
            found |= {row: record for _, row, record in arrivals}
        return [found[row] for row in rows]

    def warm(self, index: int) -> None:
        """Put all of a dense file in the cache, which must have room for `dense_bytes`."""
        size = self._context.files.entry(index).stamp.size
        _run(list(self._keeping(np.array([[index, 0, size, 0]]))))

    def jobs(self, wants: Wants, until: int) -> tuple[Iterator[Job], Wants]:
        """The work for the turns before `until`, the most urgent first, and the records left over.

        A later record comes along if it is next to an earlier one.
        """
        is_kept, is_due = self.are_kept(wants[:, 0]), wants[:, 3] < until
        requests = Requests.merging(wants[~is_kept])
        files, starts, ends, turns = requests.spans.T
        # Small records with others' between them: the machine's other ranks will want those.
        is_shared = (
            self.dense[files]
            & (ends - starts >= 2 * _PASSING_SEGMENT)
            & (requests.own_bytes < _LEAST_OWN_SHARE * (ends - starts))
        )
        if is_shared.any() and self._context.cache.limit < 16 * _PASSING_SEGMENT:
            is_shared[:] = False
        jobs = heapq.merge(
            self._keeping(wants[is_kept & is_due]),
            self._sharing(requests.only((turns < until) & is_shared).wants, until),
            self._ranging(requests.only((turns < until) & ~is_shared)),
            key=attrgetter("turn"),
        )
        return jobs, np.concatenate([wants[is_kept & ~is_due], requests.only(turns >= until).wants])

    def _keeping(self, wants: Wants) -> Iterator[Job]:
        checking = set()
        for index, start, end, turn in segments_under(wants, _KEPT_SEGMENT).tolist():
            if not self._context.cache.has(self._key((index, start, end))):
                yield Job(turn, 1, partial(self._keep, (index, start, end)))
            elif index not in self._versions and index not in checking:
                checking.add(index)
                yield Job(turn, 1, partial(self._check, index))

    def _sharing(self, wants: Wants, until: int) -> Iterator[Job]:
        size = _PASSING_SEGMENT
        for turn, _, some in Requests.merging(wants, size, size).in_turn():
            yield Job(min(turn, until - 1), 1, partial(self._pass_through, some, size))

    def _ranging(self, requests: Requests) -> Iterator[Job]:
        group: list[tuple[Range, Wants]] = []
        size = first_turn = 0
        for turn, span, some in requests.in_turn():
            first_turn = first_turn if group else turn
            group.append((span, some))
            size += span[2] - span[1]
            if len(group) == _RANGES_TOGETHER or size >= LARGEST_REQUEST:
                yield Job(first_turn, len(group), partial(self._from_ranges, group))
                group, size = [], 0
        if group:
            yield Job(first_turn, len(group), partial(self._from_ranges, group))

    def _keep(self, segment: Range) -> Arrivals:
        self._segment(segment)
        return self._check(segment[0])  # In case another process has just fetched it.

    def _check(self, index: int) -> Arrivals:
        entry = self._context.files.entry(index)
        if index not in self._versions:
            self._versions[index] = entry.remote_version(self._context.cache)
        return []

    def _pass_through(self, wants: Wants, size: int) -> Arrivals:
        return self._from_segments(wants, size) + self._check(int(wants[0, 0]))

    def _from_segments(self, wants: Wants, size: int) -> Arrivals:
        """One segment is mapped at a time, since the cache cannot evict what is mapped."""
        arrivals: Arrivals = []
        held, content = None, memoryview(b"")
        for index, start, end, turn in sorted(wants.tolist()):
            parts = []
            for at in range(start - start % size, end, size):
                if held != (index, at):
                    del content
                    held, content = (index, at), memoryview(self._segment((index, at, at + size)))
                parts.append(content[max(start - at, 0) : end - at].tobytes())
            arrivals.append((turn, (index, start, end), b"".join(parts)))
        return arrivals

    def _from_ranges(self, group: list[tuple[Range, Wants]]) -> Arrivals:
        contents = self._get([span for span, _ in group])
        return [
            (turn, (index, start, end), content[start - span[1] : end - span[1]])
            for (span, wants), content in zip(group, contents, strict=True)
            for index, start, end, turn in wants.tolist()
        ]

    def _key(self, segment: Range) -> str:
        entry = self._context.files.entry(segment[0])
        return storage.digest("segment", entry.file.path, entry.stamp, segment[1:])

    def _segment(self, segment: Range) -> pa.Buffer:
        def make() -> Iterator[pa.RecordBatch]:
            yield record_batch(self._get([segment]))

        (batch,), _, ready = self._context.cache.batches(self._key(segment), make)
        self._context.cache_hits += ready
        self._context.cache_misses += not ready
        return batch[0][0].as_buffer()

    def _get(self, spans: list[Range]) -> list[bytes]:
        files, cache = self._context.files, self._context.cache
        wanted = [(files.entry(n).file.path, self._version(n), a, b) for n, a, b in spans]
        found = objects.get_many(wanted, len(wanted))
        for (index, _, _), (_, version, _, _), content in zip(spans, wanted, found, strict=True):
            if isinstance(content, OSError):
                with files.entry(index).reading():
                    if content.errno in (errno.ESTALE, errno.ENOENT):
                        files.entry(index).check(cache)  # It says what has happened.
                        self._versions.pop(index, None)
                    raise content
            self._versions[index] = version
        return [content for content in found if isinstance(content, bytes)]

    def _version(self, index: int) -> Version:
        """A request for the indexed ETag is its own check, which saves a round trip per file."""
        stamp = self._context.files.entry(index).stamp
        is_tagged = stamp.hash.startswith(storage.TAGGED) and stamp.hash != storage.TAGGED
        if is_tagged and not self._context.files.has_companions[index]:
            return Version(stamp.size, stamp.hash.removeprefix(storage.TAGGED))
        self._check(index)
        return self._versions[index]


def _run(jobs: list[Job]) -> Arrivals:
    if len(jobs) < 2:
        return jobs[0].run() if jobs else []
    with ThreadPoolExecutor(_JOBS_AT_ONCE) as pool:
        return [each for some in pool.map(lambda job: job.run(), jobs) for each in some]
