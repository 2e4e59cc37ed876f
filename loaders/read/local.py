"""The sources on this machine's disks. They open files lazily, and keep a bounded number mapped."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa

from loaders import storage
from loaders.arrays.address import Maps
from loaders.arrays.columns import Array, Columns, Found, Ints, as_list, merge_columns
from loaders.arrays.gather import Gather
from loaders.errors import ShardcatError
from loaders.manifest.file import Locations
from loaders.read.source import Context, Request
from loaders.settings import cores

RECHECK_SECONDS = 1.0
_FEWEST_TOGETHER = 8  # For fewer records, numpy's fixed costs outweigh a loop's.
_CLOSED = np.iinfo(np.int64).min


class _Watch:
    """Looks again at files in use, so that one rewritten under its map is refused."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._fresh = np.zeros(context.files.table.num_rows, bool)
        self._expires = 0.0

    def check(self, files: Ints) -> None:
        if time.monotonic() > self._expires:
            self._fresh[:] = False
            self._expires = time.monotonic() + RECHECK_SECONDS
        fresh = self._fresh[files]
        if not fresh.all():
            for index in np.unique(files[~fresh]).tolist():
                self._context.files.entry(index).check(self._context.cache)
                self._fresh[index] = True


class Tables:
    """Rows of files that map as Arrow, in place or from the cache."""

    @staticmethod
    def serves(request: Request) -> bool:
        return request.format.parse is None

    def __init__(self, context: Context, request: Request) -> None:
        context.sources += 1
        self._context, self._fields, self._cached = context, request.fields, request.cached
        self._opened_fields = None if request.whole else request.fields
        self._watch = _Watch(context)
        self._lock = threading.Lock()
        self._close_all()

    def _close_all(self) -> None:
        # Under a shuffle no piece is likelier than another, so there is no better one to keep.
        self._gather = Gather()
        self._shift = np.full(len(self._context.files.piece_file), _CLOSED)
        self._maps = self._pinned = 0

    def fetch(self, files: Ints, at: Locations) -> dict[str, Found]:
        pieces = self._context.files.pieces_of(files, at.rows)
        with self._lock:
            if not self._cached:
                self._watch.check(files)
            shifts = self._shift.take(pieces)
            if not np.count_nonzero(shifts == _CLOSED):
                return self._gather.take(at.rows + shifts, self._fields)
            if self._open(pieces):
                return self._gather.take(at.rows + self._shift.take(pieces), self._fields)
        halves = np.array_split(np.argsort(pieces), 2)
        return merge_columns(
            len(at), [(half, self.fetch(files[half], at[half])) for half in halves]
        )

    def _open(self, pieces: Ints) -> bool:
        """Map these pieces, unless they are too many to hold at once."""
        context, file_table = self._context, self._context.files
        needed = list(dict.fromkeys(pieces.tolist()))
        if len(needed) > context.maps_each:
            return False
        closed = [piece for piece in needed if self._shift[piece] == _CLOSED]
        # An evicted entry keeps its disk space for as long as it is mapped.
        pins_too_much = self._pinned and self._pinned > context.cache.limit
        if pins_too_much or self._maps + len(closed) > context.maps_each:
            self._close_all()
            closed = needed

        def open_one(piece: int) -> tuple[list[pa.RecordBatch], int, bool]:
            index = int(file_table.piece_file[piece])
            number = piece - int(file_table.first_piece[index])
            return file_table.entry(index).open_piece(number, self._opened_fields, context.cache)

        threads = min(cores(), 8, len(closed)) if self._cached else 1
        with ThreadPoolExecutor(threads) as pool:
            opened = (pool.map if threads > 1 else map)(open_one, closed)
            for piece, (batches, pinned, ready) in zip(closed, opened, strict=True):
                shift = self._gather.rows - file_table.piece_row[piece]
                self._gather.extend(batches)
                self._shift[piece] = shift
                self._maps += 1
                self._pinned += pinned
                context.cache_hits += self._cached and ready
                context.cache_misses += not ready
        return True


class CachedRecords:
    """Records that have no place in their files, from a table of them in the cache."""

    @staticmethod
    def serves(request: Request) -> bool:
        return request.cached

    def __init__(self, context: Context, request: Request) -> None:
        self._files, self._request = context.files, request
        self._table = Tables(context, replace(request, fields=frozenset({"record"}), whole=True))

    def fetch(self, files: Ints, at: Locations) -> Columns:
        records = as_list(self._table.fetch(files, at)["record"])
        return self._request.parsed(records, self._files.each_file(files))


class MappedRecords:
    """Records that lie in their shards at an offset that the manifest gives.

    The first files to be used are mapped. Any beyond the bound are read with `pread`.
    """

    @staticmethod
    def serves(request: Request) -> bool:
        return not request.remote

    def __init__(self, context: Context, request: Request) -> None:
        context.sources += 1
        self._context, self._request = context, request
        self._watch = _Watch(context)
        self._lock = threading.Lock()
        self._maps = Maps()

    def fetch(self, files: Ints, at: Locations) -> Columns:
        table, request = self._context.files, self._request
        starts, ends = table.spans(files, at)
        is_mapped = self._map(files)
        ranges = self._maps.ranges(files, starts * is_mapped, ends * is_mapped)
        together = len(at) >= _FEWEST_TOGETHER and is_mapped.all()
        if together and request.format.parse_mapped and request.fields is not None:
            first = table.entry(int(files[0])).file
            columns = request.format.parse_mapped(ranges, request.fields, first, request.views)
            if columns is not None:
                return columns
        records = as_list(ranges)
        for place in np.flatnonzero(~is_mapped).tolist():
            entry, length = table.entry(int(files[place])), int(at.lengths[place])
            with entry.reading():
                records[place] = storage.read_range(entry.file.path, int(starts[place]), length)
            if len(records[place]) != length:
                raise _shrank(entry.file.path)
        return request.parsed(records, table.each_file(files))

    def _map(self, files: Ints) -> Array:
        """Map as many of these files as there is room for, and say which are mapped."""
        with self._lock:
            self._watch.check(files)
            is_mapped, room = self._maps.has(files), self._context.maps_each - len(self._maps)
            if room <= 0 or is_mapped.all():
                return is_mapped
            for index in np.unique(files[~is_mapped])[:room].tolist():
                entry = self._context.files.entry(index)
                with entry.reading():
                    content = storage.map_file(entry.file.path)
                if content.size != entry.stamp.size:
                    raise _shrank(entry.file.path)
                self._maps.put(index, content)
            return self._maps.has(files)


def _shrank(path: str) -> ShardcatError:
    return ShardcatError(f"{path} changed while it was read. Run `catalog build` again.")
