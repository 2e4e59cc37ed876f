"""The sources of rows that map as Arrow: in place, or from a copy in the cache."""

import threading
from functools import cached_property

import numpy as np

from loaders.arrays.columns import Columns, Found, Ints, as_list
from loaders.arrays.gather import Gather
from loaders.manifest.file import Locations
from loaders.read.recheck import Recheck
from loaders.read.source import Context, Request

_CLOSED = np.iinfo(np.int64).min


class MappedTables:
    """Rows of files that map as they are. If those are too many, they are copied like the rest."""

    @staticmethod
    def serves(request: Request) -> bool:
        return request.format.parse is None and not request.cached

    def __init__(self, context: Context, request: Request) -> None:
        self._context, self._request = context, request
        self._copy = context.copy_for(request)
        self._recheck = Recheck(context)
        self._lock = threading.Lock()
        self._gather = Gather()
        self._shift = np.full(len(context.files.piece_file), _CLOSED)

    @cached_property
    def _is_copied(self) -> bool:
        return self._copy in self._context.holdings.active

    def fetch(self, files: Ints, at: Locations) -> dict[str, Found]:
        if self._is_copied:
            return self._context.readers[self._copy].take(files, at.rows, self._request.fields)
        pieces = self._context.files.pieces_of(files, at.rows)
        with self._lock:
            self._recheck.check(files)
            shifts = self._shift.take(pieces)
            if np.count_nonzero(closed := shifts == _CLOSED):
                for piece in dict.fromkeys(pieces[closed].tolist()):
                    self._open(piece)
                shifts = self._shift.take(pieces)
            return self._gather.take(at.rows + shifts, self._request.fields)

    def _open(self, piece: int) -> None:
        table = self._context.files
        file, shift = int(table.piece_file[piece]), self._gather.rows - table.piece_row[piece]
        number = piece - int(table.first_piece[file])
        self._gather.extend(list(self._copy.decode(file, number, None)))
        self._shift[piece] = shift


class CachedTables:
    """Rows of files that must be decoded or fetched."""

    @staticmethod
    def serves(request: Request) -> bool:
        return request.format.parse is None

    def __init__(self, context: Context, request: Request) -> None:
        self._reader, self._fields = context.readers[context.copy_for(request)], request.fields

    def fetch(self, files: Ints, at: Locations) -> dict[str, Found]:
        return self._reader.take(files, at.rows, self._fields)


class CachedRecords:
    """Records that have no place in their files, from a table of them in the cache."""

    @staticmethod
    def serves(request: Request) -> bool:
        return request.cached

    def __init__(self, context: Context, request: Request) -> None:
        self._files, self._request = context.files, request
        self._reader = context.readers[context.copy_for(request)]

    def fetch(self, files: Ints, at: Locations) -> Columns:
        records = as_list(self._reader.take(files, at.rows, ["record"])["record"])
        return self._request.parsed(records, self._files.each_file(files))
