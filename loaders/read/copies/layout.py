"""How a set of rows of one Copy lies in the cache's entries.

A part is a piece of a file, or a run of its rows where the piece is too large for the cache. An
entry holds the kept rows of some consecutive parts. Its key says exactly which, so any process
that wants the same rows finds it.
"""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import xxhash

from loaders import storage
from loaders.arrays.columns import Array, Ints
from loaders.arrays.row_set import RowSet
from loaders.arrays.subset import coalesced
from loaders.read.copies.copy import Copy
from loaders.storage.ledger import BLOCK

_HEADER_BYTES = 1024


class Parts:
    """The pieces of a copy's files, those past `largest` bytes cut into equal runs."""

    def __init__(self, copy: Copy, rows: RowSet, nearly: float, largest: float = np.inf) -> None:
        """A part of which `nearly` all rows are in `rows` is kept whole, and needs no look-up."""
        self.copy, self.rows, table = copy, rows, copy.table
        pieces = np.flatnonzero(np.isin(table.piece_file, copy.files))
        self._cut(pieces, np.ones(len(pieces), np.int64), nearly)
        if (cuts := np.ceil(self.bytes * copy.scale / largest).astype(np.int64)).max(initial=0) > 1:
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
        """The bytes to decode for any row of each part."""

    def __len__(self) -> int:
        return len(self.file)

    def of(self, files: Ints, rows: Ints) -> Ints:
        if len(self.file) == len(self.copy.files):
            return self._of_file.take(files)
        return self._keys.searchsorted(files << 32 | rows, "right") - 1


class Layout:
    """The parts that keep any rows, `each` to an entry."""

    def __init__(self, parts: Parts, each: int, borrows: bool = False) -> None:
        """With `borrows`, an entry that holds more rows or columns of a part may serve."""
        self.parts, self.copy, self._each, self._borrows = parts, parts.copy, each, borrows
        self._used = np.flatnonzero(parts.kept)
        self.entry_of = np.full(len(parts), -1)
        self.entry_of[self._used] = np.arange(len(self._used)) // each
        self._bytes = np.bincount(self.entry_of[self._used], parts.bytes[self._used])
        self._keys: dict[tuple[int, bool, bool], str] = {}
        self.made: set[int] = set()
        """The entries that this process wrote."""

    def __len__(self) -> int:
        return len(self._bytes)

    def parts_in(self, entry: int) -> Ints:
        return self._used[entry * self._each :][: self._each]

    @property
    def sizes(self) -> Ints:
        """About what each entry takes on disk."""
        blocks = np.ceil((self._bytes * self.copy.scale + _HEADER_BYTES) / BLOCK)
        return BLOCK * blocks.astype(np.int64)

    def choose(self, entry: int) -> tuple[str, bool]:
        """The key to read it by, and whether that entry has all the rows of its parts."""
        own = self._key(entry, False, False)
        if self._borrows and not self.copy.cache.has(own):
            for all_rows, all_fields in (False, True), (True, False), (True, True):
                key = self._key(entry, all_rows, all_fields)
                if key != own and self.copy.cache.has(key):
                    return key, all_rows
        return own, False

    def open(
        self, entry: int, at_least: int = 0, on_batch: Callable[[], None] = lambda: None
    ) -> tuple[pa.Buffer, bool, bool]:
        """The mapped entry, whether it has all rows, and whether it was there, or NoRoomError."""
        copy, (key, all_rows) = self.copy, self.choose(entry)
        own = self._key(entry, False, False)
        if key != own and (content := copy.cache.find(key)) is not None:
            return content, all_rows, True
        estimate = float(self._bytes[entry])
        expected = max(at_least, int(estimate * copy.scale))
        content, was_there = copy.cache.get(own, lambda: self._batches(entry, on_batch), expected)
        if not was_there:
            self.made.add(entry)
        elif entry not in self.made:
            copy.learn(max(content.size - _HEADER_BYTES, estimate / 8), estimate)
        return content, False, was_there

    def _batches(self, entry: int, on_batch: Callable[[], None]) -> Iterator[pa.RecordBatch]:
        def decoded() -> Iterator[pa.RecordBatch]:
            parts, copy = self.parts, self.copy
            for part in self.parts_in(entry).tolist():
                file, piece = int(parts.file[part]), int(parts.piece[part])
                number = piece - int(copy.table.first_piece[file])
                for batch in copy.decode(file, number, self._rows(part)):
                    on_batch()
                    copy.learn(batch.nbytes, batch.num_rows * parts.row_bytes[part])
                    yield batch

        return coalesced(decoded())

    def _rows(self, part: int) -> Ints | None:
        parts, table = self.parts, self.copy.table
        start, end = int(parts.start[part]), int(parts.end[part])
        if parts.is_whole[part]:
            is_piece = end - start == table.piece_rows[parts.piece[part]]
            return None if is_piece else np.arange(start, end)
        base = int(table.first_row[parts.file[part]])
        return start + parts.rows.between(base + start, base + end)

    def _key(self, entry: int, all_rows: bool, all_fields: bool) -> str:
        if (which := (entry, all_rows, all_fields)) not in self._keys:
            parts, fields = self.parts, None if all_fields else self.copy.fields
            spans = []
            for part in self.parts_in(entry).tolist():
                file, start, end = (int(a[part]) for a in (parts.file, parts.start, parts.end))
                base, rows = int(self.copy.table.first_row[file]), ""
                if not (all_rows or parts.is_whole[part]):
                    rows = xxhash.xxh3_128_hexdigest(parts.rows.spelled(base + start, base + end))
                spans.append((self.copy.name(file), start, end, rows))
            self._keys[which] = storage.digest(spans, fields and sorted(fields))
        return self._keys[which]
