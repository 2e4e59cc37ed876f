"""Open files lazily, keep a bounded number mapped, and fetch a batch of rows from them."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from loaders import storage
from loaders.arrays import address
from loaders.arrays.columns import Found, Ints, merge
from loaders.arrays.gather import Gather
from loaders.errors import RowError, ShardcatError
from loaders.manifest.file import Locations
from loaders.read.file_table import FileTable
from loaders.settings import cores
from loaders.storage import reading
from loaders.storage.cache import Cache


def _allowed_maps() -> int:
    try:
        return int(Path("/proc/sys/vm/max_map_count").read_text())
    except (OSError, ValueError):
        return 65_530  # Linux's default.


MOST_MAPS = _allowed_maps() // 5  # The rest is for other datasets, and for torch.
RECHECK_SECONDS = 1.0
_CLOSED = np.iinfo(np.int64).min


@dataclass
class Context:
    """What the sources of one reader share."""

    files: FileTable
    cache: Cache = field(default_factory=Cache)
    sources: int = 0
    locality: tuple[int, int] = (1, 1)
    """How the order reads: the rows in a run of neighbours, and those that it mixes at a time."""
    cache_hits: int = 0
    cache_misses: int = 0

    @property
    def maps_each(self) -> int:
        return max(64, MOST_MAPS // max(self.sources, 1))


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


class TableSource:
    """Rows of files that map as Arrow, in place or from the cache."""

    def __init__(
        self, context: Context, fields: Sequence[str] | None, whole: bool, cached: bool
    ) -> None:
        """`whole` says that `fields` are all that the files have."""
        context.sources += 1
        self._context, self._fields, self._cached = context, fields, cached
        self._opened_fields = None if whole else fields
        self._watch = _Watch(context)
        self._lock = threading.Lock()
        self._close_all()

    def _close_all(self) -> None:
        # Under a shuffle no piece is likelier than another, so there is no better one to keep.
        self._gather = Gather()
        self._shift = np.full(len(self._context.files.piece_file), _CLOSED)
        self._maps = self._pinned = 0

    def read(self, files: Ints, rows: Ints) -> dict[str, Found]:
        pieces = self._context.files.pieces_of(files, rows)
        with self._lock:
            if not self._cached:
                self._watch.check(files)
            if self._shift.take(pieces).min() != _CLOSED or self._open(pieces):
                names = self._gather.names if self._fields is None else self._fields
                return self._gather.find(rows + self._shift.take(pieces), names)
        halves = np.array_split(np.argsort(pieces), 2)
        parts = [(half, self.read(files[half], rows[half])) for half in halves]
        names = list(dict.fromkeys(name for _, part in parts for name in part))
        return {
            name: merge(len(rows), [(at, part[name]) for at, part in parts if name in part])
            for name in names
        }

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


class SpanSource:
    """Records that lie in their shards at an offset that the manifest gives."""

    def __init__(self, context: Context) -> None:
        context.sources += 1
        self._context = context
        self._watch = _Watch(context)
        self._lock = threading.Lock()
        self._maps: list[pa.Buffer] = []
        self._addresses = np.zeros(context.files.table.num_rows, np.int64)
        self._sizes = context.files.table["size"].to_numpy()

    def mapped(self, files: Ints, at: Locations) -> tuple[Ints, Ints] | None:
        """The addresses where the records start and end, if all their files are mapped."""
        addresses = self._addresses_of(files, at)
        if not addresses.all():
            return None
        starts = addresses + at.offsets
        address.read_ahead(starts, ends := starts + at.lengths)
        return starts, ends

    def read(self, files: Ints, at: Locations) -> list[bytes]:
        """The first files to be used are mapped. Any beyond the bound are read with `pread`."""
        addresses = self._addresses_of(files, at)
        starts = addresses + at.offsets
        ends = np.where(addresses == 0, starts, starts + at.lengths)
        address.read_ahead(starts, ends)
        records: list[bytes] = address.strings_between(starts, ends, text=False)
        for place in np.flatnonzero(addresses == 0).tolist():
            entry = self._context.files.entry(int(files[place]))
            length = int(at.lengths[place])
            with reading(entry.file.path, entry.format):
                records[place] = storage.read_range(entry.file.path, int(at.offsets[place]), length)
            if len(records[place]) != length:
                raise _shrank(entry.file.path)
        return records

    def _addresses_of(self, files: Ints, at: Locations) -> Ints:
        """Where each record's file is mapped, or 0."""
        if (at.offsets < 0).any() or (at.offsets + at.lengths > self._sizes[files]).any():
            raise RowError("the manifest places it outside the file")
        with self._lock:
            self._watch.check(files)
            addresses = self._addresses[files]
            if not addresses.all() and len(self._maps) < self._context.maps_each:
                self._map(np.unique(files[addresses == 0]))
                addresses = self._addresses[files]
        return addresses

    def _map(self, files: Ints) -> None:
        for index in files[: self._context.maps_each - len(self._maps)].tolist():
            entry = self._context.files.entry(index)
            with reading(entry.file.path, entry.format):
                content = storage.map_file(entry.file.path)
            if content.size != entry.stamp.size:
                raise _shrank(entry.file.path)
            self._maps.append(content)
            self._addresses[index] = address.address_of(content)


def _shrank(path: str) -> ShardcatError:
    return ShardcatError(f"{path} changed while it was read. Run `catalog build` again.")
