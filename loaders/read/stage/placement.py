"""How a set of rows of one Copy lies in the cache's entries.

A chunk is a piece of a file, or a run of its rows where the piece is too large for the cache. An
entry holds the kept rows of some consecutive chunks. Its key says exactly which, so any process
that wants the same rows finds it.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import xxhash

from loaders.arrays.columns import Array, Ints
from loaders.arrays.row_set import RowSet
from loaders.arrays.subset import coalesced
from loaders.read.stage.copy import Copy, entry_key
from loaders.storage.cache import BLOCK
from loaders.storage.entry import Entry
from loaders.threads import GoOn

_HEADER_BYTES = 1024


class Chunks:
    """The pieces of a copy's files, those past `largest` bytes cut into equal runs."""

    def __init__(self, copy: Copy, rows: RowSet, nearly: float, largest: float = np.inf) -> None:
        """A chunk of which `nearly` all rows are in `rows` is kept whole, and needs no look-up."""
        self.copy, self.rows, table = copy, rows, copy.table
        pieces = np.flatnonzero(np.isin(table.piece_file, copy.files))
        self._cut(pieces, np.ones(len(pieces), np.int64), nearly)
        if (cuts := np.ceil(self.bytes / largest).astype(np.int64)).max(initial=0) > 1:
            self._cut(pieces, np.clip(cuts, 1, np.maximum(self.end - self.start, 1)), nearly)
        self._keys = self.file << 32 | self.start
        self._of_file = np.full(table.table.num_rows, -1)
        self._of_file[self.file] = np.arange(len(self.file))

    def _cut(self, pieces: Ints, cuts: Ints, nearly: float) -> None:
        table = self.copy.table
        self.piece: Ints = np.repeat(pieces, cuts)
        self.file: Ints = table.piece_file[self.piece]
        first, size = table.piece_row[self.piece], table.piece_rows[self.piece]
        number = np.arange(len(self.piece)) - np.repeat(np.cumsum(cuts) - cuts, cuts)
        self.start: Ints = first + size * number // np.repeat(cuts, cuts)
        self.end: Ints = first + size * (number + 1) // np.repeat(cuts, cuts)
        base = table.first_row[self.file]
        self.before: Ints = self.rows.locate(base + self.start)[0]
        self.wanted: Ints = self.rows.locate(base + self.end)[0] - self.before
        self.is_whole: Array = self.wanted >= nearly * (self.end - self.start)
        self.kept: Ints = np.where(self.is_whole, self.end - self.start, self.wanted)
        self.row_bytes = self.copy.row_bytes(self.file)
        self.bytes: Array = self.kept * self.row_bytes
        self.cost: Array = size * self.row_bytes * self.copy.is_decoded
        """The bytes to decode for any row of each chunk."""

    def __len__(self) -> int:
        return len(self.file)

    def of(self, files: Ints, rows: Ints) -> Ints:
        if len(self.file) == len(self.copy.files):
            return self._of_file.take(files)
        return self._keys.searchsorted(files << 32 | rows, "right") - 1

    def decode(self, chunk: int) -> Iterator[pa.RecordBatch]:
        """Its kept rows."""
        table, piece = self.copy.table, int(self.piece[chunk])
        start, end = int(self.start[chunk]), int(self.end[chunk])
        if not self.is_whole[chunk]:
            base = int(table.first_row[self.file[chunk]])
            return self.copy.decode(piece, start + self.rows.between(base + start, base + end))
        is_piece = end - start == table.piece_rows[piece]
        return self.copy.decode(piece, None if is_piece else np.arange(start, end))


class Placement:
    """The chunks that keep any rows, `each` to an entry. Entries are numbered from 0."""

    def __init__(self, chunks: Chunks, each: int, borrows: bool = False) -> None:
        """With `borrows`, an entry that holds more rows or columns of a chunk may serve."""
        self.chunks, self.copy, self._each, self._borrows = chunks, chunks.copy, each, borrows
        self._used = np.flatnonzero(chunks.kept)
        self.entry_of = np.full(len(chunks), -1)
        self.entry_of[self._used] = np.arange(len(self._used)) // each
        self._bytes = np.bincount(self.entry_of[self._used], chunks.bytes[self._used])
        self.sizes: Ints = BLOCK * np.ceil((self._bytes + _HEADER_BYTES) / BLOCK).astype(np.int64)
        """About what each entry takes on disk."""
        self._keys: dict[tuple[int, bool, bool], str] = {}

    def __len__(self) -> int:
        return len(self._bytes)

    def chunks_in(self, number: int) -> Ints:
        return self._used[number * self._each :][: self._each]

    def choose(self, number: int) -> tuple[str, bool]:
        """The key to read it by, and whether that entry has all the rows of its chunks."""
        own = self._key(number, False, False)
        if self._borrows and not self.copy.cache.has(own):
            for all_rows, all_fields in (False, True), (True, False), (True, True):
                key = self._key(number, all_rows, all_fields)
                if key != own and self.copy.cache.has(key):
                    return key, all_rows
        return own, False

    def open(
        self, number: int, at_least: int = 0, go_on: GoOn = lambda: None
    ) -> tuple[Entry, bool]:
        """The entry, made if need be, and whether it has all rows. It may raise NoRoomError."""

        def decoded() -> Iterator[pa.RecordBatch]:
            for chunk in self.chunks_in(number).tolist():
                for batch in self.chunks.decode(chunk):
                    go_on()
                    yield batch

        cache, own = self.copy.cache, self._key(number, False, False)
        key, all_rows = self.choose(number)
        if key != own and (borrowed := cache.find(key)):
            return borrowed, all_rows
        expected = max(at_least, int(self._bytes[number]))
        return cache.get(own, lambda: coalesced(decoded()), expected), False

    def _key(self, number: int, all_rows: bool, all_fields: bool) -> str:
        if (which := (number, all_rows, all_fields)) not in self._keys:
            chunks, fields = self.chunks, None if all_fields else self.copy.fields
            spans = []
            for chunk in self.chunks_in(number).tolist():
                file, start, end = (int(a[chunk]) for a in (chunks.file, chunks.start, chunks.end))
                base, rows = int(self.copy.table.first_row[file]), ""
                if not (all_rows or chunks.is_whole[chunk]):
                    rows = xxhash.xxh3_128_hexdigest(chunks.rows.spelled(base + start, base + end))
                spans.append((self.copy.name(file), start, end, rows))
            self._keys[which] = entry_key(spans, fields)
        return self._keys[which]
