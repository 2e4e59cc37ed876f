"""Keep the cache ahead of a pass: a step goes on only when all that it reads is there.

Where the manifest does not fit, the cache holds the stretch being read and the one after it.
"""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import count

from loaders.feed.cost import refuse_global_shuffle
from loaders.feed.schedule import Schedule
from loaders.order.plan import Plan, Step
from loaders.read.copies.fill import Fill
from loaders.read.manifest_reader import ManifestReader

_PATIENCE_SECONDS = 2.0
_PATIENCE_FOR_RANKS = 30.0  # Another rank may be a slow step behind.


class Filler:
    def __init__(self, rows: ManifestReader, plan: Plan, rank: int, ranks: int) -> None:
        self._holdings, self._plan = rows.context.holdings, plan
        self._schedule = schedule = Schedule(rows, plan, rank, ranks)
        self._patience = _PATIENCE_FOR_RANKS if len(schedule.here) > 1 else _PATIENCE_SECONDS
        if plan.options.shuffle is True:
            refuse_global_shuffle(self._holdings, len(schedule.here) / ranks)

    def runs(
        self, steps: Iterator[Step], endless: bool, unread: Callable[[], int]
    ) -> Generator[Iterator[Step]]:
        """The steps, each with its stretch. A run must be read to its end before the next starts,
        as its rows then make room. `unread` says how many of the steps given may not be read yet.
        """
        if not self._holdings.active:
            yield steps
            return
        is_over = False

        def run() -> Iterator[Step]:
            nonlocal is_over
            for step in gated:
                if step is None:
                    return
                yield step
            is_over = True

        with closing(self._gated(steps, endless, unread)) as gated:
            while not is_over:
                yield run()

    def _gated(
        self, steps: Iterator[Step], endless: bool, unread: Callable[[], int]
    ) -> Generator[Step | None]:
        """None ends a run."""
        if (step := next(steps, None)) is None:
            return
        if self._schedule.is_filled():
            self._holdings.hits += sum(len(x.parts_in(n)) for x, n in self._holdings.entries())
            yield step
            yield from steps
            return
        at = start = self._plan.steps_before(step.epoch) + step.number
        end = math.inf if endless else self._plan.steps_before(step.epoch + 1)
        current = Fill(self._holdings, partial(self._schedule.everything, at, end))
        previous = upcoming = None
        try:
            while step:
                if at >= current.end:
                    if previous:
                        yield None
                        previous.close()
                    previous, start = current, at
                    current, upcoming = upcoming or self._stretch(at, 0), None
                if at >= current.ready and not current.wait(at, 0):
                    yield None
                    if previous:
                        previous.close()
                    previous = None
                    self._holdings.release()
                    attempts = count(1)
                    while not current.wait(at, self._patience):
                        current.close()
                        current = self._stretch(at, next(attempts))
                if previous and at - unread() > start:
                    previous.close()
                    previous = None
                if current.ready == math.inf and current.end < end and not (previous or upcoming):
                    upcoming = self._stretch(int(current.end), 0)
                step.stretch = current.key
                yield step
                at, step = at + 1, next(steps, None)
            yield None
        finally:
            for fill in filter(None, (upcoming, current, previous)):
                fill.close()
            if current.key:
                self._holdings.release()

    def _stretch(self, first: int, attempt: int) -> Fill:
        return Fill(self._holdings, partial(self._schedule.stretch, first, attempt))
