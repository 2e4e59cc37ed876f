"""All the copies that one reader of a manifest needs, and their layouts."""

import threading
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Protocol
from weakref import WeakSet

import numpy as np

from loaders import storage
from loaders.arrays.columns import Array, Ints
from loaders.arrays.row_set import RowSet, RowSetBuilder, row_set
from loaders.manifest.file import Manifest
from loaders.manifest.header import ROW_MASK
from loaders.order.indexes import cached_arrays
from loaders.read.copies.copy import Copy
from loaders.read.copies.layout import Layout, Parts
from loaders.read.copies.stretch import Stretch
from loaders.read.file_table import FileTable
from loaders.storage import entry
from loaders.storage.cache import Cache
from loaders.storage.ledger import BLOCK

_NEARLY_ALL = 0.9
_WORTH_KEEPING = 1 << 18  # Fewer rows are listed sooner than an entry is written.
_LEAST_PART_BYTES = 64 << 10
_STRETCH_ENTRIES = 256
_STRETCH_ENTRY_BYTES = 256 << 10


class _Reader(Protocol):
    def release(self, but: str | None) -> None: ...


class Holdings:
    def __init__(self, manifest: Manifest, table: FileTable, cache: Cache, most_maps: int) -> None:
        self.manifest, self.table, self.cache, self.most_maps = manifest, table, cache, most_maps
        self.copies: dict[object, Copy] = {}
        self.ids_of: dict[str, tuple[object, Callable[[], Iterable[Ints]]]] = {}
        """For each user: what its rows depend on besides the manifest, and all their ids."""
        self.readers: WeakSet[_Reader] = WeakSet()
        self.hits = self.misses = 0
        """The parts that filling found in the cache, and those that this process decoded."""
        self._rows: dict[tuple[str, ...], RowSet] = {}
        self._layouts: dict[tuple[Copy, bool], tuple[Layout, float]] = {}
        self._lock = threading.RLock()

    @cached_property
    def active(self) -> list[Copy]:
        """The copies to make: of what must be decoded, and of the least of too many to map."""
        in_place = [copy for copy in self.copies.values() if not copy.is_decoded]
        in_place.sort(key=lambda copy: self.table.sizes[copy.files].mean())
        while sum(len(copy.files) for copy in in_place) > self.most_maps:
            del in_place[0]
        return [copy for copy in self.copies.values() if copy not in in_place]

    def most_bytes(self) -> int:
        """About how much cache the manifest fills, if it repeats no row. It reads none of them."""
        total = 0.0
        for copy in self.active:
            columns = {"referenced" if user else "selected" for user in copy.users}
            uses = np.sum([self.manifest.shards[name].to_numpy() for name in columns], axis=0)
            rows = np.minimum(uses[self.table.shard_of[copy.files]], self.table.rows[copy.files])
            entries = np.minimum(rows, self.table.piece_counts[copy.files]).sum()
            total += float(rows @ copy.row_bytes(copy.files))
            total += BLOCK * min(int(entries), self.most_maps)
        return int(total)

    def needed_bytes(self) -> int:
        """The same, from the distinct rows and what has been seen of their size."""
        return sum(int(self.whole(copy).sizes.sum()) for copy in self.active)

    @cached_property
    def pass_bytes(self) -> float:
        """What it takes to decode once each piece that the manifest reads."""
        each = (self.whole(copy, by_piece=True).parts for copy in self.active)
        return sum(float(parts.cost @ (parts.wanted > 0)) for parts in each)

    def entries(self) -> list[tuple[Layout, int]]:
        """Those that hold the whole manifest."""
        return [(x, entry) for x in map(self.whole, self.active) for entry in range(len(x))]

    def whole(self, copy: Copy, by_piece: bool = False) -> Layout:
        """All the rows that the manifest reads, in few enough entries to map or one for a piece."""
        with self._lock:
            layout, scale = self._layouts.get((copy, by_piece), (None, 0.0))
            if layout is None or (not by_piece and copy.scale > 2 * scale):
                # A power of two, so that processes agree though the default limit drifts.
                half = max(2 ** (self.cache.limit.bit_length() - 2), _LEAST_PART_BYTES)
                largest = np.inf if by_piece else half
                parts = Parts(copy, self._rows_of(copy.users), _NEARLY_ALL, largest)
                layout = Layout(parts, 1 if by_piece else self.pieces_each, borrows=not by_piece)
                self._layouts[copy, by_piece] = layout, copy.scale
            return layout

    @cached_property
    def pieces_each(self) -> int:
        """It is the same for any columns, so that `cache warm` serves every reader."""
        table = self.table
        pieces = int(table.piece_counts[table.uses > 0].sum())
        return max(1, -(-pieces // self.most_maps))

    def layout_in(self, copy: Copy, stretch: Stretch) -> Layout:
        if not stretch.rows:
            return self.whole(copy, by_piece=True)
        parts = Parts(copy, stretch.rows[repr(copy.users)], 1.0)
        most = max(1, min(_STRETCH_ENTRIES, self.most_maps // len(self.active)))
        entries = int(np.clip(parts.bytes.sum() // _STRETCH_ENTRY_BYTES, 1, most))
        return Layout(parts, max(1, -(-int(np.count_nonzero(parts.kept)) // entries)))

    def layout(self, copy: Copy, key: str) -> Layout | None:
        """For the stretch with this key, or None if the cache has lost it."""
        if not key:
            return self.whole(copy)
        if (content := self.cache.find(key)) is None:
            return None
        return self.layout_in(copy, Stretch.of(entry.batches_in(content)[0]))

    def release(self, but: str | None = None) -> None:
        """Drop the readers' maps, but for those of one stretch."""
        for reader in list(self.readers):
            reader.release(but)

    def row_numbers(self, ids: Ints) -> Ints:
        """Samples as the members of a RowSet."""
        return self.table.shard_start[self.manifest.shards_of(ids)] + (ids & ROW_MASK)

    def _rows_of(self, users: tuple[str, ...]) -> RowSet:
        def build() -> dict[str, Array]:
            builder = RowSetBuilder(self.table.row_count)
            for user in users:
                for ids in self.ids_of[user][1]():
                    builder.add(self.row_numbers(ids))
            return builder.finish().arrays

        if users not in self._rows:
            name = "rows", self.numbering, [(user, self.ids_of[user][0]) for user in users]
            is_small = self.table.uses.sum() < _WORTH_KEEPING
            arrays = build() if is_small else cached_arrays(self.manifest, name, build)
            self._rows[users] = row_set(arrays)
        return self._rows[users]

    @cached_property
    def numbering(self) -> str:
        """Differs between manifests of the same rows whose RowSets differ."""
        shards = self.manifest.shards.select(["dataset", "shard", "rows"])
        return storage.digest([column.to_pylist() for column in shards.columns])
