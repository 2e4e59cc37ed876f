"""Rows of a Copy: from the cache's entries, made on demand, or else straight from the files."""

import threading
import time
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa

from loaders.arrays.columns import Found, Ints, Places, copied, groups, merge_columns
from loaders.arrays.gather import Gather
from loaders.read import files as file_checks
from loaders.read.stage.copies import Copies, Cut
from loaders.read.stage.copy import Copy
from loaders.read.stage.placement import Placement
from loaders.storage import pressure
from loaders.storage.cache import NoRoomError
from loaders.storage.entry import Entry
from loaders.threads import ordered_map

_ABSENT = -(1 << 61)  # Any sum with it stays below zero.
_WORTH_RELEASING = 16  # The part of the limit from which others may ask for a reader's maps.


class _Mapped:
    """The entries of a window that are mapped, end to end."""

    def __init__(self, window: str, placement: Placement, cut: Entry | None) -> None:
        self.window, self.placement, self.gather, self.bytes = window, placement, Gather(), 0
        chunks = placement.chunks
        self._shift = np.full(len(chunks), _ABSENT)
        self._is_whole = chunks.is_whole.copy()
        self._all_whole = bool((chunks.is_whole | (chunks.kept == 0)).all())
        self._entries, self._looked = [cut] if cut else [], time.monotonic()

    def has_changed(self) -> bool:
        """Whether something has written to an entry. It looks as often as it does at shards."""
        if time.monotonic() < self._looked + file_checks.RECHECK_SECONDS:
            return False
        if any(entry.has_changed() for entry in self._entries):
            return True
        self._looked = time.monotonic()
        return False

    def indexes(self, files: Ints, rows: Ints) -> Ints:
        """Each row's place in `gather`, or a negative number."""
        chunks = self.placement.chunks
        chunk = chunks.of(files, rows)
        if not self._all_whole:
            before, is_kept = chunks.rows.locate(chunks.copy.table.first_row.take(files) + rows)
            rows = np.where(self._is_whole.take(chunk), rows, np.where(is_kept, before, _ABSENT))
        found: Ints = rows + self._shift.take(chunk)
        return found

    def closed(self, files: Ints, rows: Ints) -> list[int]:
        """The entries that these rows are in and that are not mapped, in the rows' order."""
        chunk = self.placement.chunks.of(files, rows)
        found = self.placement.entry_of[chunk[self._shift[chunk] == _ABSENT]]
        return list(dict.fromkeys(found[found >= 0].tolist()))

    def add(self, number: int, entry: Entry, all_rows: bool) -> None:
        chunks, some = self.placement.chunks, self.placement.chunks_in(number)
        is_whole = chunks.is_whole[some] | all_rows
        counts = np.where(is_whole, (chunks.end - chunks.start)[some], chunks.kept[some])
        starts = self.gather.rows + np.cumsum(counts) - counts
        self.gather.extend(entry.batches())
        self._entries.append(entry)
        self._is_whole[some] = is_whole
        self._shift[some] = starts - np.where(is_whole, chunks.start[some], chunks.before[some])
        self.bytes += entry.content.size


class CopyReader:
    def __init__(self, copies: Copies, copy: Copy) -> None:
        self._copies, self._copy = copies, copy
        copies.readers.add(self)
        self._lock = threading.Lock()
        self._mapped: _Mapped | None = None
        self._was_used = self._overflows = False
        pressure.release_in_forks(self)

    def release(self, but: str | None = None) -> None:
        if (mapped := self._mapped) and mapped.window != but:
            self._mapped = None

    def is_needed(self) -> bool:
        was_used, self._was_used = self._was_used, False
        return self._lock.locked() or (was_used and not self._overflows)

    def take(
        self, files: Ints, rows: Ints, names: Iterable[str] | None, window: str
    ) -> dict[str, Found]:
        with self._lock:
            self._was_used, mapped = True, self._mapped
            if mapped and mapped.window == window and not mapped.has_changed():
                indexes = mapped.indexes(files, rows)
                if not np.count_nonzero(indexes < 0):
                    return mapped.gather.take(indexes, names)
            else:
                self._mapped = None
            del mapped
            return self._take_slowly(files, rows, names, window)

    def _take_slowly(
        self, files: Ints, rows: Ints, names: Iterable[str] | None, window: str
    ) -> dict[str, Found]:
        found: list[tuple[Places, Mapping[str, Found]]] = []
        left = np.arange(len(rows))
        for is_retry in False, True:
            if (mapped := self._mapped or self._enter(window)) is None:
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
            self._copies.release()
            pressure.ask_for_room(self._copy.cache.folder)
        if len(left):
            found.append((left, self._uncached(files[left], rows[left], names)))
        return merge_columns(len(rows), found)

    def _enter(self, window: str) -> _Mapped | None:
        """None if the cache has no such window."""
        copies, copy = self._copies, self._copy
        copies.release(but=window)
        if not window:
            mapped = _Mapped(window, copies.whole(copy), None)
        elif cut := copies.cache.find(window):
            mapped = _Mapped(window, copies.placement(copy, Cut.of(cut.batches()[0])), cut)
        else:
            return None
        self._mapped = mapped
        self._overflows = not window and copies.needed_bytes() > copies.cache.limit
        return mapped

    def _open(self, mapped: _Mapped, files: Ints, rows: Ints) -> bool:
        """Map the entries of these rows. Says whether all had room."""
        placement, copies = mapped.placement, self._copies

        def open_one(number: int) -> tuple[Entry, bool] | None:
            try:
                found = placement.open(number)
            except NoRoomError:
                return None
            # A file that has changed is refused, even though its copy would do.
            copies.table.check_once(placement.chunks.file[placement.chunks_in(number)])
            return found

        closed, had_room = mapped.closed(files, rows), True
        opened = ordered_map(open_one, closed, self._threads_for(len(closed)))
        for number, found in zip(closed, opened, strict=True):
            if found is None:
                had_room = False
                continue
            mapped.add(number, *found)
            if not found[0].was_there:
                copies.counts.add(False, len(placement.chunks_in(number)))
        if mapped.bytes * len(copies.active) > copies.cache.limit // _WORTH_RELEASING:
            pressure.release_when_asked(self, copies.cache.folder)
        return had_room

    def _uncached(self, files: Ints, rows: Ints, names: Iterable[str] | None) -> dict[str, Found]:
        """Decode each row's piece, and keep nothing but the rows."""
        distinct, places = np.unique(files << 32 | rows, return_inverse=True)
        files, rows = distinct >> 32, distinct & 0xFFFFFFFF

        def decode(group: tuple[int, Places]) -> list[pa.RecordBatch]:
            return list(self._copy.decode(group[0], rows[group[1]]))

        pieces = groups(self._copies.table.pieces_of(files, rows))
        self._copies.counts.add(False, len(pieces))
        decoded = ordered_map(decode, pieces, self._threads_for(len(pieces)))
        return Gather(batch for batches in decoded for batch in batches).take(places, names)

    def _threads_for(self, jobs: int) -> int:
        threads = min(self._copies.threads, jobs)
        return threads if threads > 1 else 0
