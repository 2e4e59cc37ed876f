"""Cut the next window from the plan: as many steps as have room, for the least decoding.

An order that reads a few pieces at a time gets whole pieces, which serve the next window too. One
that is spread over many gets just the rows of its steps.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import SupportsFloat

import numpy as np

from loaders.arrays.columns import Array, Ints
from loaders.arrays.row_set import RowSetBuilder
from loaders.manifest.file import Locations
from loaders.read.stage.copies import Copies, Cut, Keeps
from loaders.read.stage.placement import Chunks
from loaders.storage.cache import BLOCK

_ROWS_AT_ONCE = 1 << 16
_ENOUGH_ROWS = 1 << 20
_FIRST_PIECES = 64
_EARLY_BYTES = 32 << 20
_WELL_USED, _USED_UP = 0.45, 0.9

Found = Mapping[str, Locations]
"""The rows that some steps read: the manifest's own under '', and each reference column's."""


def lacks_long_pieces(copies: Copies) -> bool:
    """Whether `Cutter.early` is worth a try."""
    table, long = copies.table, 4 * _EARLY_BYTES
    sizes = table.cache_bytes / np.maximum(table.piece_counts, 1)
    some = [copy for copy in copies.active if copy.stops_early and sizes[copy.files].max() > long]
    if not copies.knows_rows():
        return bool(some)
    return any(
        x.chunks.cost[x.chunks_in(number)].max() > long
        and not copies.cache.has(x.choose(number)[0])
        for x in map(copies.whole, some)
        for number in range(len(x))
    )


class Reads:
    """What the steps from some step to the end of its epoch read, several steps at a time."""

    def __init__(self, steps: Iterator[Ints], locate: Callable[[Ints], Found]) -> None:
        self._steps, self._locate = steps, locate
        self._held: list[Ints] = []
        self.done = self.rows = 0

    def take_while(self, accept: Callable[[Found], bool]) -> Iterator[Found]:
        """Offer ever more steps, then close in on the first step refused. Yields each taken."""
        size, was_refused = 1, False
        while size:
            self._held += islice(self._steps, max(size - len(self._held), 0))
            if not (some := self._held[:size]):
                return
            positions = np.concatenate(some)
            if accept(found := self._locate(positions)):
                del self._held[:size]
                self.done, self.rows = self.done + len(some), self.rows + len(positions)
                size *= 1 if was_refused or len(positions) >= _ROWS_AT_ONCE else 2
                yield found
            else:
                size, was_refused = len(some) // 2, True


def chunks_read(chunks: Chunks, found: Found) -> Ints:
    """The chunk of each row that is read from a copy."""
    return _rows_read(chunks, found)[0]


def _rows_read(chunks: Chunks, found: Found) -> tuple[Ints, Ints]:
    """With each row's number in its file."""
    places, rows = [], []
    for at in (found[user] for user in chunks.copy.users):
        files = chunks.copy.file_of[at.shards]
        rows.append(at.rows[files >= 0])
        places.append(chunks.of(files[files >= 0], rows[-1]))
    return np.concatenate(places), np.concatenate(rows)


class _PieceUse:
    """How many rows some steps read of each piece. The pieces of all copies lie end to end."""

    def __init__(self, copies: Copies, reads: Reads, keeps: Keeps) -> None:
        each = [copies.by_piece(copy, keeps) for copy in copies.active]
        self._reads, self._most_maps = reads, copies.most_maps
        self._chunks = [placement.chunks for placement in each]
        self._sizes: Ints = np.concatenate([np.append(x.sizes, 0)[x.entry_of] for x in each])
        self.wanted: Ints = np.concatenate([chunks.wanted for chunks in self._chunks])
        self.cost: Array = np.concatenate([chunks.cost for chunks in self._chunks])
        self.row_bytes: Array = np.concatenate([chunks.row_bytes for chunks in self._chunks])
        self.counts: Ints = np.zeros(len(self.wanted), np.int64)
        self._first_use: Ints = np.full(len(self.wanted), -1)

    def add(self, found: Found, fits: Callable[[Ints], bool]) -> bool:
        """Count these rows, if the counts that they lead to fit."""
        more = [np.bincount(chunks_read(c, found), minlength=len(c)) for c in self._chunks]
        if not fits(counts := np.minimum(self.counts + np.concatenate(more), self.wanted)):
            return False
        self._first_use[(counts > 0) & (self.counts == 0)] = self._reads.done
        self.counts = counts
        return True

    def reach(self, found: Found) -> Array:
        """The bytes to decode of each piece, to get as far as these rows."""
        each = []
        for chunks in self._chunks:
            ends, (places, rows) = chunks.start.copy(), _rows_read(chunks, found)
            np.maximum.at(ends, places, rows + 1)
            if not chunks.copy.stops_early:
                ends = np.where(ends > chunks.start, chunks.end, ends)
            each.append((ends - chunks.start) * chunks.row_bytes)
        return np.concatenate(each)

    def pieces_fit(self, counts: Ints, budget: float) -> bool:
        size = self._sizes @ (counts > 0) + 8 * len(counts) + BLOCK
        return bool(size <= budget and np.count_nonzero(counts) <= self._most_maps)

    @property
    def first_use(self) -> list[Ints]:
        return np.split(self._first_use, np.cumsum(list(map(len, self._chunks)))[:-1])


class Cutter:
    """`half` is the room that lets the next window be filled while this one is read."""

    def __init__(self, copies: Copies, reads: Callable[[], Reads], epoch_steps: int, half: float):
        self._copies, self._reads, self._epoch_steps, self._half = copies, reads, epoch_steps, half

    def short(self) -> Cut | None:
        """A few whole pieces. It needs no scan of the manifest, so the first batch comes soon."""
        use = _PieceUse(self._copies, reads := self._reads(), "all")

        def fits(counts: Ints) -> bool:
            is_few = (counts > 0).sum() <= max(_FIRST_PIECES, int((use.counts > 0).sum()))
            return use.pieces_fit(counts, self._half) and (is_few or not reads.done)

        for _ in reads.take_while(lambda found: use.add(found, fits)):
            if reads.rows >= _ENOUGH_ROWS:
                break
        return Cut(reads.done, "all", use.first_use, {}) if reads.done else None

    def early(self) -> Cut | None:
        """The rows of the first steps, if they lie so early in their pieces that this saves time.

        Only a format that can stop within a piece gains by it.
        """
        copies, table = self._copies, self._copies.table
        use = _PieceUse(copies, reads := self._reads(), "all")
        builders = {copy.users: RowSetBuilder(table.row_count) for copy in copies.active}
        reach, most = np.zeros(len(use.cost)), None

        def accept(found: Found) -> bool:
            nonlocal reach, most
            further = np.maximum(reach, use.reach(found))
            most = most or further.sum() + min(_EARLY_BYTES, self._half / 2)

            def fits(counts: Ints) -> bool:
                has_room = counts @ use.row_bytes + table.row_count // 4 <= self._half / 2
                return bool(has_room and further.sum() <= min(most, use.cost @ (counts > 0) / 2))

            if not use.add(found, fits):
                return False
            reach = further
            self._add_rows(builders, found)
            return True

        for _ in reads.take_while(accept):
            pass
        rows = {repr(users): builder.finish() for users, builder in builders.items()}
        return Cut(reads.done, "steps", use.first_use, rows) if reads.done else None

    def _add_rows(self, builders: Mapping[tuple[str, ...], RowSetBuilder], found: Found) -> None:
        for users, builder in builders.items():
            for at in (found[user] for user in users):
                builder.add(self._copies.table.shard_start[at.shards] + at.rows)

    def cheapest(self, before: Cut | None) -> Cut | None:
        """Within half of the room, unless that costs much more. None if no step has room."""
        choices = []
        for budget in self._half, 2 * self._half:
            cut, share_read = self._of_pieces(budget, before)
            if share_read >= _WELL_USED:
                return cut
            choices.append(cut)
        choices.insert(0, self._of_rows(self._half))
        if not choices[0].steps:
            choices[0] = self._of_rows(2 * self._half)
        usable = (cut for cut in choices if cut.steps)
        return min(usable, key=lambda cut: cut.decoded / cut.steps, default=None)

    def _of_pieces(self, budget: float, before: Cut | None) -> tuple[Cut, float]:
        """With the share of what it adds to the cache that it reads."""
        use = _PieceUse(self._copies, reads := self._reads(), "manifest")
        kept = use.wanted * use.row_bytes
        for _ in reads.take_while(lambda at: use.add(at, lambda n: use.pieces_fit(n, budget))):
            # A large cache must not put off the first batch, by a long look ahead.
            used, held = use.counts @ use.row_bytes, kept @ (use.counts > 0)
            if reads.rows >= _ENOUGH_ROWS and used >= _USED_UP * held:
                break
        is_new = use.counts > 0
        if before and before.keeps == "manifest":
            is_new &= np.concatenate(before.first_use) < 0
        # Weighted by use, so that pieces which the next window will go on with count for little.
        shares = use.counts / np.maximum(use.wanted, 1)
        passes = self._epoch_steps / max(reads.done, 1)
        passes *= _ratio(shares @ use.cost, self._copies.pass_bytes)
        passes *= _ratio(shares @ use.cost, shares**2 @ use.cost)
        cut = Cut(reads.done, "manifest", use.first_use, {}, float(use.cost @ is_new), passes)
        return cut, _ratio(use.counts @ use.row_bytes + 1, kept @ is_new + 1) if cut.steps else 0.0

    def _of_rows(self, budget: float) -> Cut:
        copies, table = self._copies, self._copies.table
        use = _PieceUse(copies, reads := self._reads(), "manifest")
        builders = {copy.users: RowSetBuilder(table.row_count) for copy in copies.active}

        def size(counts: Ints) -> float:
            sets = len(builders) * min(8 * int(counts.sum()), table.row_count // 4)
            rounding = BLOCK * (1 + len(copies.active))
            return float(1.01 * counts @ use.row_bytes) + sets + 8 * len(counts) + rounding

        def accept(found: Found) -> bool:
            if not use.add(found, lambda counts: size(counts) <= budget):
                return False
            self._add_rows(builders, found)
            return True

        while True:
            for _ in reads.take_while(accept):
                pass
            rows = {repr(users): builder.finish() for users, builder in builders.items()}
            # A row that was read twice was counted twice, so there may be room for more.
            counted = size(use.counts)
            use.counts = np.concatenate(
                [Chunks(copy, rows[repr(copy.users)], 1.0).wanted for copy in copies.active]
            )
            if size(use.counts) > 0.95 * counted:
                break
        decoded = float(use.cost @ (use.counts > 0))
        windows = math.ceil(self._epoch_steps / max(reads.done, 1))
        passes = windows * _ratio(decoded, copies.pass_bytes)
        return Cut(reads.done, "steps", use.first_use, rows, decoded, passes)


def _ratio(part: SupportsFloat, whole: SupportsFloat) -> float:
    return float(part) / float(whole) if whole else 0.0
