"""`batching=ByLength(window, column)`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from loaders.arrays.columns import Ints
from loaders.manifest.header import ROUND
from loaders.order.batching.spans import EvenSpans, rows_in
from loaders.order.indexes import codes_of, group_index, lengths_of
from loaders.order.memo import Memo
from loaders.order.permutation import key_from, subkeys
from loaders.order.seams import Inputs, ShufflerFor, require_whole


@dataclass(frozen=True)
class ByLength:
    """Batch rows of like length together, within each `window` of batches."""

    window: int = 64
    column: str = "tokens"

    def __post_init__(self) -> None:
        require_whole(self, "window")


class LengthBatcher(EvenSpans):
    def __init__(self, rule: ByLength, inputs: Inputs, shuffler_for: ShufflerFor) -> None:
        lengths_of(inputs.manifest, np.zeros(1, np.int64), rule.column, "ByLength")
        self.shuffler = shuffler_for(group_index(inputs.manifest, column=None))
        super().__init__(inputs, int(self.shuffler.sizes[0]), "rows")
        self._rule, self._inputs = rule, inputs
        self._window = Memo(self._make_window, 4)
        self._begun = np.zeros(0, np.int64)
        """The positions from the first place on, where a window of another size had sorted them."""

    @property
    def _window_rows(self) -> int:
        return self._rule.window * self._size

    def resized(self, epoch: int, steps: int, size: int) -> Self:
        rest = super().resized(epoch, steps, size)
        window, given = divmod(rest._first - self._first, self._window_rows)
        opened = self._make_window(epoch, window)[given:] if given else self._begun[:0]
        beyond = self._begun[rest._first - self._first + len(opened) :]
        rest._begun, rest._window = np.concatenate([opened, beyond]), Memo(rest._make_window, 4)
        return rest

    def rows(self, epoch: int, starts: Ints, counts: Ints) -> Iterator[tuple[Ints, None]]:
        return rows_in(starts, counts, partial(self._positions, epoch))

    def _positions(self, epoch: int, places: Ints) -> Ints:
        windows, within = np.divmod(places - self._first, self._window_rows)
        cuts = np.flatnonzero(np.diff(windows)) + 1
        parts = zip(windows[np.append(0, cuts)].tolist(), np.split(within, cuts), strict=True)
        return np.concatenate([self._window(epoch, window)[at] for window, at in parts])

    def _make_window(self, epoch: int, window: int) -> Ints:
        inputs, first = self._inputs, window * self._window_rows
        # What drop_last leaves out goes before the sort, or it would always be the longest rows.
        end = min(first + self._window_rows, self._end - self._first)
        positions = self._begun[first:end]
        if len(places := self._first + np.arange(first + len(positions), end)):
            positions = np.append(positions, self.shuffler.positions(epoch, places))
        stages = np.zeros(len(positions), np.int64)
        if "stage" in inputs.manifest.carried:
            stages[1:] = np.cumsum(np.diff(codes_of(inputs.manifest, "stage", positions)) != 0)
        if ROUND in inputs.manifest.schema.names and len(inputs.manifest) == self._total:
            stages += inputs.manifest.numbers(self._first + np.arange(first, end), ROUND)
        lengths = lengths_of(
            inputs.manifest, positions, self._rule.column, "ByLength", exact=inputs.version > 1
        )
        shuffled = bool(inputs.shuffle)
        key = key_from(inputs.key(epoch if shuffled else 0, "lengths"), window)
        return positions[_by_length(lengths, stages, self._size, key, shuffled)]


def _by_length(lengths: Ints, stages: Ints, batch: int, key: int, shuffled: bool) -> Ints:
    """An order for one window: cut it into batches of like length, and keep stages in place."""
    count = len(lengths)
    order = np.lexsort((lengths, stages))
    batches = np.arange(count) // batch
    # Rows are mixed within a batch, so that no rank always gets the longest.
    order = order[np.lexsort((subkeys(key, np.arange(count)), stages, batches))]
    if not shuffled:
        return order
    whole = np.arange(count // batch)
    # Summed, a batch that straddles two stages sorts between those of either.
    places = stages[whole * batch] + stages[whole * batch + batch - 1]
    moved = np.lexsort((subkeys(key, whole + count), places))
    cut = len(whole) * batch
    return np.concatenate([order[:cut].reshape(-1, batch)[moved].reshape(-1), order[cut:]])
