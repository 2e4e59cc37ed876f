"""Cut the next stretch from the plan: as many steps as have room, for the least decoding.

An order that reads a few pieces at a time gets whole pieces, which serve the next stretch too. One
that is spread over many gets just the rows of its steps.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import SupportsFloat

import numpy as np

from loaders.arrays.columns import Array, Ints
from loaders.arrays.row_set import RowSet, RowSetBuilder
from loaders.manifest.file import Locations
from loaders.read.copies.holdings import Holdings
from loaders.read.copies.layout import Parts
from loaders.read.copies.stretch import Stretch
from loaders.storage.ledger import BLOCK

_CHUNK_ROWS = 1 << 16
_ENOUGH_ROWS = 1 << 20
_WELL_USED, _USED_UP = 0.45, 0.9


class Reads:
    """What the steps from some step to the end of its epoch read, a chunk of steps at a time."""

    def __init__(
        self, steps: Iterator[Ints], locate: Callable[[Ints], Mapping[str, Locations]]
    ) -> None:
        self._steps, self._locate = steps, locate
        self._held: list[Ints] = []
        self.done = self.rows = 0

    def take_while(
        self, accept: Callable[[Mapping[str, Locations]], bool]
    ) -> Iterator[Mapping[str, Locations]]:
        """Offer ever larger chunks, then close in on the first step refused. Yields each taken."""
        size, was_refused = 1, False
        while size:
            self._held += islice(self._steps, max(size - len(self._held), 0))
            if not (chunk := self._held[:size]):
                return
            positions = np.concatenate(chunk)
            if accept(found := self._locate(positions)):
                del self._held[:size]
                self.done, self.rows = self.done + len(chunk), self.rows + len(positions)
                size *= 1 if was_refused or len(positions) >= _CHUNK_ROWS else 2
                yield found
            else:
                size, was_refused = len(chunk) // 2, True


def parts_read(parts: Parts, found: Mapping[str, Locations]) -> Ints:
    """The part of each row that is read from a copy."""
    each = []
    for at in (found[user] for user in parts.copy.users):
        files = parts.copy.file_of[at.shards]
        each.append(parts.of(files[files >= 0], at.rows[files >= 0]))
    return np.concatenate(each)


class _Tally:
    """How many rows some steps read of each piece. The pieces of all copies lie end to end."""

    def __init__(self, holdings: Holdings, reads: Reads) -> None:
        layouts = [holdings.whole(copy, by_piece=True) for copy in holdings.active]
        self.reads, self.parts = reads, [layout.parts for layout in layouts]
        self.wanted: Ints = np.concatenate([parts.wanted for parts in self.parts])
        self.cost: Array = np.concatenate([parts.cost for parts in self.parts])
        self.row_bytes: Array = np.concatenate([p.row_bytes * p.copy.scale for p in self.parts])
        self.sizes: Ints = np.concatenate([np.append(x.sizes, 0)[x.entry_of] for x in layouts])
        self.counts: Ints = np.zeros(len(self.wanted), np.int64)
        self.first_use: Ints = np.full(len(self.wanted), -1)

    def add(self, found: Mapping[str, Locations], fits: Callable[[Ints], bool]) -> bool:
        more = [np.bincount(parts_read(p, found), minlength=len(p)) for p in self.parts]
        if not fits(counts := np.minimum(self.counts + np.concatenate(more), self.wanted)):
            return False
        self.first_use[(counts > 0) & (self.counts == 0)] = self.reads.done
        self.counts = counts
        return True

    def stretch(self, rows: dict[str, RowSet], decoded: float, passes: float) -> Stretch:
        first_use = np.split(self.first_use, np.cumsum(list(map(len, self.parts)))[:-1])
        return Stretch(self.reads.done, first_use, rows, decoded, passes)


class Cutter:
    def __init__(
        self,
        holdings: Holdings,
        reads: Callable[[], Reads],
        epoch_steps: int,
        at_hand: Array | None,
    ) -> None:
        """`at_hand` marks the pieces that the stretch before holds whole."""
        self._holdings, self._reads, self._epoch_steps = holdings, reads, epoch_steps
        self._at_hand = at_hand

    def cut(self, half: float, room: float) -> Stretch | None:
        """Within `half`, so that the next can be filled meanwhile, unless that costs much more."""
        choices = []
        for budget in half, room:
            stretch, use = self._of_pieces(budget)
            if use >= _WELL_USED:
                return stretch
            choices.append(stretch)
        choices.insert(0, self._of_rows(half))
        if not choices[0].steps:
            choices[0] = self._of_rows(room)
        usable = (stretch for stretch in choices if stretch.steps)
        return min(usable, key=lambda stretch: stretch.decoded / stretch.steps, default=None)

    def _of_pieces(self, budget: float) -> tuple[Stretch, float]:
        """With the share of what it adds to the cache that it reads."""
        tally = _Tally(self._holdings, reads := self._reads())
        kept = tally.wanted * tally.row_bytes
        most_maps = self._holdings.most_maps

        def fits(counts: Ints) -> bool:
            size = tally.sizes @ (counts > 0) + 8 * len(counts) + BLOCK
            return bool(size <= budget and np.count_nonzero(counts) <= most_maps)

        for _ in reads.take_while(lambda found: tally.add(found, fits)):
            # A large cache must not put off the first batch, by a long look ahead.
            used, held = tally.counts @ tally.row_bytes, kept @ (tally.counts > 0)
            if reads.rows >= _ENOUGH_ROWS and used >= _USED_UP * held:
                break
        is_new = tally.counts > 0
        if self._at_hand is not None:
            is_new &= ~self._at_hand
        used = tally.counts @ tally.row_bytes
        # Weighted by use, so that pieces which the next stretch will go on with count for little.
        shares = tally.counts / np.maximum(tally.wanted, 1)
        passes = (
            self._epoch_steps
            / max(reads.done, 1)
            * _ratio(shares @ tally.cost, self._holdings.pass_bytes)
        )
        passes *= _ratio(shares @ tally.cost, shares**2 @ tally.cost)
        use = _ratio(used + 1, kept @ is_new + 1) if reads.done else 0.0
        return tally.stretch({}, float(tally.cost @ is_new), passes), use

    def _of_rows(self, budget: float) -> Stretch:
        holdings = self._holdings
        tally = _Tally(holdings, reads := self._reads())
        builders = {c.users: RowSetBuilder(holdings.table.row_count) for c in holdings.active}

        def size(counts: Ints) -> float:
            sets = len(builders) * min(8 * int(counts.sum()), holdings.table.row_count // 4)
            rounding = BLOCK * (1 + len(tally.parts))
            return float(1.01 * counts @ tally.row_bytes) + sets + 8 * len(counts) + rounding

        def accept(found: Mapping[str, Locations]) -> bool:
            if not tally.add(found, lambda counts: size(counts) <= budget):
                return False
            for users, builder in builders.items():
                for at in (found[user] for user in users):
                    builder.add(holdings.table.shard_start[at.shards] + at.rows)
            return True

        while True:
            for _ in reads.take_while(accept):
                pass
            rows = {repr(users): builder.finish() for users, builder in builders.items()}
            # A row that was read twice was counted twice, so there may be room for more.
            counted = size(tally.counts)
            tally.counts = np.concatenate(
                [Parts(copy, rows[repr(copy.users)], 1.0).wanted for copy in holdings.active]
            )
            if size(tally.counts) > 0.95 * counted:
                break
        decoded = float(tally.cost @ (tally.counts > 0))
        turns = math.ceil(self._epoch_steps / max(reads.done, 1))
        return tally.stretch(rows, decoded, turns * _ratio(decoded, self._holdings.pass_bytes))


def _ratio(part: SupportsFloat, whole: SupportsFloat) -> float:
    return float(part) / float(whole) if whole else 0.0
