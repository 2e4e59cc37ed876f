"""Fetch records from remote shards, transferring little more than their own bytes.

Where a manifest takes most of a shard, it is fetched in segments that the machine's cache keeps,
for other ranks and later epochs. Other rows are fetched as byte ranges, neighbours together.
"""

import errno
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from loaders import storage
from loaders.arrays.columns import Columns, Ints
from loaders.formats.base import record_batch
from loaders.manifest.file import Locations
from loaders.read.source import Context, Request
from loaders.storage import objects
from loaders.storage.stores import Version

_REQUESTS_AT_ONCE = 16
_GAP_BYTES = 4096
_DENSE_SHARE = 0.5
_SMALLEST_SEGMENT, _LARGEST_SEGMENT = 16 << 10, 4 << 20
_KEPT_SEGMENT = 1 << 20  # Where the cache can hold them all.

Range: TypeAlias = tuple[int, int, int]
"""A file's index, a start and an end."""


class RemoteRecords:
    """The source of records that lie in objects, at an offset that the manifest gives."""

    @staticmethod
    def serves(request: Request) -> bool:
        return request.remote and not request.cached

    def __init__(self, context: Context, request: Request) -> None:
        self._files, self._request, self._spans = context.files, request, RemoteSpans(context)

    def fetch(self, files: Ints, at: Locations) -> Columns:
        records = self._spans.read(files, *self._files.spans(files, at))
        return self._request.parsed(records, self._files.each_file(files))


class RemoteSpans:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._versions: dict[int, Version] = {}
        file_table = context.files
        is_dense = file_table.uses >= _DENSE_SHARE * np.maximum(file_table.rows, 1)
        self.dense = file_table.remote & ~file_table.cached & is_dense
        self.dense_bytes = int(file_table.sizes[self.dense].sum())
        self._row_bytes = self.dense_bytes / max(int(file_table.rows[self.dense].sum()), 1)

    def _segment_bytes(self) -> int:
        """0 if segments would be evicted before the rest of their rows are wanted."""
        if not self.dense_bytes:
            return 0
        if self.dense_bytes <= self._context.cache.limit:
            return _KEPT_SEGMENT
        # Each run of rows wastes about one segment at its ends.
        run, window = self._context.locality
        size = min(run * self._row_bytes / 20, self._context.cache.limit / 256, _LARGEST_SEGMENT)
        fits = 2 * window * self._row_bytes < self._context.cache.limit
        return 1 << int(np.log2(size)) if size >= _SMALLEST_SEGMENT and fits else 0

    def read(self, files: Ints, starts: Ints, ends: Ints) -> list[bytes]:
        rows: list[Range] = list(zip(files.tolist(), starts.tolist(), ends.tolist(), strict=True))
        size = self._segment_bytes()
        covers: dict[Range, list[Range]] = {
            (file, start, end): [
                (file, a, a + size) for a in range(start - start % size, end, size)
            ]
            for file, start, end in rows
            if size and self.dense[file]
        }
        jobs: dict[Range, Callable[[Range], bytes | pa.Buffer]] = {
            segment: self._cached for segments in covers.values() for segment in segments
        }
        for merged, members in _merged(sorted(set(rows) - covers.keys())):
            jobs[merged] = self._fetch
            covers |= {row: [merged] for row in members}
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            found = dict(zip(jobs, pool.map(lambda job: jobs[job](job), jobs), strict=True))
        return [
            b"".join(
                found[part][max(row[1] - part[1], 0) : row[2] - part[1]] for part in covers[row]
            )
            for row in rows
        ]

    def warm(self, index: int) -> None:
        """Put all of a dense file in the cache, which must have room for `dense_bytes`."""
        size = self._context.files.entry(index).stamp.size
        segments = ((index, at, at + _KEPT_SEGMENT) for at in range(0, size, _KEPT_SEGMENT))
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            for _ in pool.map(self._cached, segments):
                pass

    def _fetch(self, wanted: Range) -> bytes:
        index, start, end = wanted
        entry = self._context.files.entry(index)
        with entry.reading():
            try:
                if index not in self._versions:
                    self._versions[index] = entry.remote_version(self._context.cache)
                return objects.get(entry.file.path, self._versions[index], start, end)
            except OSError as error:
                if error.errno in (errno.ESTALE, errno.ENOENT):
                    entry.check(self._context.cache)  # It says what has happened, and what to do.
                    self._versions.pop(index, None)
                raise

    def _cached(self, segment: Range) -> pa.Buffer:
        entry = self._context.files.entry(segment[0])
        if segment[0] not in self._versions:
            self._versions[segment[0]] = entry.remote_version(self._context.cache)
        key = storage.digest("segment", entry.file.path, entry.stamp, segment[1:])
        (batch,), _, ready = self._context.cache.batches(key, partial(self._as_batch, segment))
        self._context.cache_hits += ready
        self._context.cache_misses += not ready
        return batch[0][0].as_buffer()

    def _as_batch(self, segment: Range) -> Iterator[pa.RecordBatch]:
        yield record_batch([self._fetch(segment)])


def _merged(rows: list[Range]) -> Iterator[tuple[Range, list[Range]]]:
    """Sorted rows as requests. A small gap costs less than another request."""
    group: list[Range] = []
    for row in rows:
        if group and (
            row[0] != group[0][0]
            or row[1] - group[-1][2] > _GAP_BYTES
            or row[2] - group[0][1] > _LARGEST_SEGMENT
        ):
            yield (group[0][0], group[0][1], group[-1][2]), group
            group = []
        group.append(row)
    if group:
        yield (group[0][0], group[0][1], group[-1][2]), group
