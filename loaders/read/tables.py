"""The sources of rows that map as Arrow."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa

from loaders.arrays.columns import Columns, Found, Ints, as_list, merge_columns
from loaders.arrays.gather import Gather
from loaders.manifest.file import Locations
from loaders.read.recheck import Recheck
from loaders.read.source import Context, Request
from loaders.settings import cores

_CLOSED = np.iinfo(np.int64).min


class Tables:
    """Rows of files that map as Arrow, in place or from the cache."""

    @staticmethod
    def serves(request: Request) -> bool:
        return request.format.parse is None

    def __init__(self, context: Context, request: Request) -> None:
        context.sources += 1
        self._context, self._fields, self._cached = context, request.fields, request.cached
        self._opened_fields = None if request.whole else request.fields
        self._watch = Recheck(context)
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
