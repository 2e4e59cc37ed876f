"""Rows of a Copy: from the cache's entries, made on demand, or else straight from the files."""

import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from loaders.arrays.columns import Found, Ints, Places, copied, groups, merge_columns
from loaders.arrays.gather import Gather
from loaders.read.copies.copy import Copy
from loaders.read.copies.fill import threads_for
from loaders.read.copies.holdings import Holdings
from loaders.read.copies.layout import Layout
from loaders.read.copies.stretch import current_stretch
from loaders.storage import entry as entries
from loaders.storage import pressure
from loaders.storage.ledger import NoRoomError

_ABSENT = -(1 << 61)  # Any sum with it stays below zero.
_WORTH_RELEASING = 16  # The part of the limit from which others may ask for a reader's maps.


class _Mapped:
    """The entries of a layout that are mapped, end to end."""

    def __init__(self, key: str, layout: Layout) -> None:
        self.key, self.layout, self.gather, self.bytes = key, layout, Gather(), 0
        parts = layout.parts
        self._shift = np.full(len(parts), _ABSENT)
        self._is_whole = parts.is_whole.copy()
        self._all_whole = bool((parts.is_whole | (parts.kept == 0)).all())

    def indexes(self, files: Ints, rows: Ints) -> Ints:
        """Each row's place in `gather`, or a negative number."""
        parts = self.layout.parts
        part = parts.of(files, rows)
        if not self._all_whole:
            before, is_kept = parts.rows.locate(parts.copy.table.first_row.take(files) + rows)
            rows = np.where(self._is_whole.take(part), rows, np.where(is_kept, before, _ABSENT))
        found: Ints = rows + self._shift.take(part)
        return found

    def closed(self, files: Ints, rows: Ints) -> list[int]:
        """The entries that these rows are in and that are not mapped, in the rows' order."""
        part = self.layout.parts.of(files, rows)
        found = self.layout.entry_of[part[self._shift[part] == _ABSENT]]
        return list(dict.fromkeys(found[found >= 0].tolist()))

    def add(self, entry: int, batches: list[pa.RecordBatch], size: int, all_rows: bool) -> None:
        parts, some = self.layout.parts, self.layout.parts_in(entry)
        is_whole = parts.is_whole[some] | all_rows
        counts = np.where(is_whole, (parts.end - parts.start)[some], parts.kept[some])
        starts = self.gather.rows + np.cumsum(counts) - counts
        self.gather.extend(batches)
        self._is_whole[some] = is_whole
        self._shift[some] = starts - np.where(is_whole, parts.start[some], parts.before[some])
        self.bytes += size


class CopyReader:
    def __init__(self, holdings: Holdings, copy: Copy) -> None:
        self._holdings, self._copy = holdings, copy
        holdings.readers.add(self)
        self._lock = threading.Lock()
        self._mapped: _Mapped | None = None
        self._was_used = self._overflows = False
        pressure.release_in_forks(self)

    def release(self, but: str | None = None) -> None:
        if (mapped := self._mapped) and mapped.key != but:
            self._mapped = None

    def is_needed(self) -> bool:
        was_used, self._was_used = self._was_used, False
        return self._lock.locked() or (was_used and not self._overflows)

    def take(self, files: Ints, rows: Ints, names: Iterable[str] | None) -> dict[str, Found]:
        with self._lock:
            self._was_used, mapped = True, self._mapped
            if mapped and mapped.key == current_stretch():
                indexes = mapped.indexes(files, rows)
                if not np.count_nonzero(indexes < 0):
                    return mapped.gather.take(indexes, names)
            del mapped
            return self._take_slowly(files, rows, names)

    def _take_slowly(
        self, files: Ints, rows: Ints, names: Iterable[str] | None
    ) -> dict[str, Found]:
        found: list[tuple[Places, Mapping[str, Found]]] = []
        left = np.arange(len(rows))
        for is_retry in False, True:
            if (mapped := self._current()) is None:
                break
            had_room = self._open(mapped, files[left], rows[left])
            indexes = mapped.indexes(files[left], rows[left])
            if (has := indexes >= 0).all() and not found:
                return mapped.gather.take(indexes, names)
            if has.any():
                # Copies, so that they do not pin what is about to be released.
                columns = mapped.gather.take(indexes[has], names).items()
                found.append((left[has], {name: copied(column) for name, column in columns}))
                del columns
            left, mapped = left[~has], None
            if had_room or is_retry:
                break
            self._holdings.release()
            pressure.ask_for_room(self._copy.cache.folder)
        if len(left):
            found.append((left, self._uncached(files[left], rows[left], names)))
        return merge_columns(len(rows), found)

    def _current(self) -> _Mapped | None:
        key, mapped, holdings = current_stretch(), self._mapped, self._holdings
        if mapped is None or mapped.key != key:
            mapped = None
            holdings.release(but=key)
            if (layout := holdings.layout(self._copy, key)) is not None:
                self._mapped = mapped = _Mapped(key, layout)
                self._overflows = not key and holdings.needed_bytes() > holdings.cache.limit
        return mapped

    def _open(self, mapped: _Mapped, files: Ints, rows: Ints) -> bool:
        """Map the entries of these rows. Says whether all had room."""
        layout, holdings, copy = mapped.layout, self._holdings, self._copy

        def open_one(entry: int) -> tuple[list[pa.RecordBatch], int, bool, bool] | None:
            try:
                content, all_rows, was_there = layout.open(entry)
            except NoRoomError:
                return None
            for file in layout.parts.file[layout.parts_in(entry)].tolist():
                copy.check(file)
            return entries.batches_in(content), content.size, all_rows, was_there

        closed, had_room = mapped.closed(files, rows), True
        threads = min(threads_for([copy]), len(closed))
        with ThreadPoolExecutor(max(threads, 1)) as pool:
            opened = (pool.map if threads > 1 else map)(open_one, closed)
            for entry, found in zip(closed, opened, strict=True):
                if found is None:
                    had_room = False
                    continue
                batches, size, all_rows, was_there = found
                mapped.add(entry, batches, size, all_rows)
                holdings.misses += 0 if was_there else len(layout.parts_in(entry))
        if mapped.bytes * len(holdings.active) > copy.cache.limit // _WORTH_RELEASING:
            pressure.release_when_asked(self, copy.cache.folder)
        return had_room

    def _uncached(self, files: Ints, rows: Ints, names: Iterable[str] | None) -> dict[str, Found]:
        """Decode each row's piece, and keep nothing but the rows."""
        copy, table = self._copy, self._copy.table
        distinct, places = np.unique(files << 32 | rows, return_inverse=True)
        files, rows = distinct >> 32, distinct & 0xFFFFFFFF

        def decode(group: tuple[int, Places]) -> list[pa.RecordBatch]:
            piece, some = group
            file = int(table.piece_file[piece])
            return list(copy.decode(file, piece - int(table.first_piece[file]), rows[some]))

        pieces = groups(table.pieces_of(files, rows))
        self._holdings.misses += len(pieces)
        with ThreadPoolExecutor(threads_for([copy])) as pool:
            gather = Gather(batch for batches in pool.map(decode, pieces) for batch in batches)
        return gather.take(places, names)
