"""The stager that decodes rows into the cache, for the steps that this machine's ranks take next.

A manifest that fits is one window. Any other is cut into windows of half the room each.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Container, Iterator
from functools import partial
from itertools import groupby
from operator import itemgetter

import numpy as np

from loaders import storage
from loaders.arrays.columns import Ints
from loaders.order.plan import Plan, end_to_end
from loaders.read.manifest_reader import ManifestReader
from loaders.read.references import picks_key
from loaders.read.stage.cache_window import CacheWindow, Slot
from loaders.read.stage.copies import Cut
from loaders.read.stage.cost import SHARE, Costs, refuse_global_shuffle
from loaders.read.stage.cutting import Cutter, Found, Reads, chunks_read, lacks_long_pieces
from loaders.storage import pressure
from loaders.storage.staged import UNCACHED
from loaders.threads import GoOn

_SHARE_IN_COMPANY = 0.44  # What is left over lets a newcomer's share grow, window by window.
_UNCACHED_STEPS = 64
_PATIENCE_SECONDS = 2.0
_PATIENCE_FOR_RANKS = 30.0  # Another rank may be a slow step behind.
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Filler:
    label = "Filling the cache"

    def __init__(self, rows: ManifestReader, plan: Plan, rank: int, ranks: int) -> None:
        self._rows, self._plan, self._rank, self._ranks = rows, plan, rank, ranks
        self._copies = copies = rows.context.copies
        self._here = here = ranks_here(rank, ranks)
        self._patience = _PATIENCE_FOR_RANKS if len(here) > 1 else _PATIENCE_SECONDS
        self._costs = Costs(copies, plan.options.shuffle, len(here) / ranks)
        self._recent: deque[set[str]] = deque(maxlen=3)
        """The keys of the last windows, which other ranks and workers may still have mapped."""
        self.threads = copies.threads
        self._excess = 1.0
        """The last window's bytes over their estimate. Selected rows are often the long ones."""
        if plan.options.shuffle is True:
            refuse_global_shuffle(copies, len(here) / ranks)

    def is_done(self) -> bool:
        copies = self._copies
        if not copies.knows_rows():
            return False
        slots = copies.entries()
        if is_done := all(copies.cache.has(x.choose(number)[0]) for x, number in slots):
            copies.counts.add(True, sum(len(x.chunks_in(number)) for x, number in slots))
        return is_done

    def windows(self, first: int, end: float, attempt: int, go_on: GoOn) -> Iterator[CacheWindow]:
        copies, cut = self._copies, None
        self._excess *= 2 if attempt else 1
        # While such a window is read, long pieces are decoded, or the manifest is scanned.
        for name, how, is_of_use in (
            ("early", Cutter.early, lacks_long_pieces(copies)),
            ("short", Cutter.short, not copies.knows_rows()),
        ):
            if is_of_use and not attempt and (window := self._window(first, name, how, go_on)).cut:
                yield window
                first = int(window.end)
                break
        for copy in copies.active if first < end else ():
            copies.rows_of(copy, go_on)
        if first < end and not attempt and (whole := self._whole(first, end, go_on)):
            yield whole
            return
        while first < end:
            window = self._window(first, attempt, partial(Cutter.cheapest, before=cut), go_on)
            cut = window.cut
            if self._rank == self._here[0]:  # Now, so that other ranks do not count as others.
                room = self._room(0, ())
                self._costs.note(cut, self._plan.place_of(first)[0], room, self._excess)
            yield window
            if window.estimate and not window.failures:
                self._excess = max(window.bytes / window.estimate, 1 / 8)
            else:
                self._excess = max(self._excess / 2, 1)
            first, attempt = int(window.end), 0

    def _whole(self, first: int, end: float, go_on: GoOn) -> CacheWindow | None:
        """All that the steps up to `end` read, if there is room."""
        copies = self._copies
        needed, slots = int(copies.needed_bytes() * self._excess), copies.entries()
        # Entries of several pieces would bring along those of other machines' lanes.
        has_lanes = getattr(self._plan.options.shuffle, "lanes", 1) > 1
        takes_more = has_lanes and copies.pieces_each > 1 and len(self._here) < self._ranks
        if needed > copies.cache.limit or takes_more:
            return None
        keys = {placement.choose(number)[0] for placement, number in slots}
        if needed > self._room(needed, keys):
            return None
        self._recent.append(keys)
        return CacheWindow(copies, slots, self._as_read(first, end, go_on), end, self._patience)

    def _window(
        self, first: int, attempt: object, how: Callable[[Cutter], Cut | None], go_on: GoOn
    ) -> CacheWindow:
        """The first of the machine's ranks to get here cuts it for all."""
        copies, cache = self._copies, self._copies.cache
        epoch, number = self._plan.place_of(first)
        room, in_epoch = self._room(cache.limit // 2, ()), self._plan.steps_in(epoch)
        half = room * (SHARE if room > 0.99 * cache.limit else _SHARE_IN_COMPANY) / self._excess
        cutter = Cutter(copies, partial(self._reads, epoch, number, go_on), in_epoch, half)
        key = storage.digest(self._name(), first, attempt)
        cache.discard(key)  # One that nobody has mapped was cut for the room of another time.
        stored = cache.get(key, lambda: [made.as_batch()] if (made := how(cutter)) else [])
        if not (batches := stored.batches()):
            end = first + min(_UNCACHED_STEPS, in_epoch - number)
            return CacheWindow(copies, [], [], end, self._patience, UNCACHED.window)
        cut = Cut.of(batches[0], copy=True)
        order: list[tuple[int, Slot]] = []
        for copy, first_use in zip(copies.active, cut.first_use, strict=True):
            placement, used = copies.placement(copy, cut), np.flatnonzero(first_use >= 0)
            used = used[np.argsort(-first_use[used], kind="stable")]  # The earliest wins below.
            numbers, steps = placement.entry_of[used].tolist(), (first + first_use[used]).tolist()
            earliest = dict(zip(numbers, steps, strict=True))
            order += [(earliest[number], (placement, number)) for number in sorted(earliest)]
        slots, end = [slot for _, slot in order], first + cut.steps
        window = CacheWindow(copies, slots, self._shared(order), end, self._patience, key, cut)
        self._recent.append({key, *window.keys})
        return window

    def _name(self) -> str:
        copies, picks = self._copies, self._rows.options.picks
        each = [(c.name(int(c.files[0])), c.users, sorted(c.fields or ())) for c in copies.active]
        reading = copies.manifest.fingerprint, copies.numbering, each, picks
        return storage.digest("window", reading, self._plan.options, self._here, self._ranks)

    def _room(self, wanted: int, own: Container[str]) -> int:
        """The limit less what others have pinned. If that is under `wanted`, they are asked."""
        cache, recent = self._copies.cache, set().union(*self._recent)

        def measure() -> int:
            return cache.limit - cache.held_by_others(lambda key: key in own or key in recent)

        if (room := measure()) < wanted:
            self._copies.release()
            pressure.ask_for_room(cache.folder)
            time.sleep(pressure.ANSWER_SECONDS)
            room = measure()
        return max(room, 0)

    def _reads(self, epoch: int, number: int, go_on: GoOn) -> Reads:
        walks = [self._plan.walk(epoch, number, rank, self._ranks) for rank in self._here]
        key = picks_key(self._plan.options.seed, epoch)

        def positions() -> Iterator[Ints]:
            """With each one's salt beside it, if it has one."""
            for steps in zip(*walks, strict=True):
                go_on()
                some, salts = end_to_end(steps)
                yield some if isinstance(salts, int) else np.stack([some, salts.view(np.int64)], 1)

        def locate(some: Ints) -> Found:
            if some.ndim == 1:
                return self._rows.locations(some, key)
            return self._rows.locations(some[:, 0].copy(), key, some[:, 1].view(np.uint64))

        return Reads(positions(), locate)

    def _as_read(self, first: int, end: float, go_on: GoOn) -> Iterator[tuple[int, Slot | None]]:
        """The whole manifest's entries as the plan comes to them."""
        left = {x: set(range(len(x))) for x in map(self._copies.whole, self._copies.active)}
        while first < end and any(left.values()):
            epoch, number = self._plan.place_of(first)
            reads, step = self._reads(epoch, number, go_on), first
            for found in reads.take_while(lambda _: True):
                order: list[tuple[int, Slot]] = []
                for placement, unseen in left.items():
                    numbers = np.unique(placement.entry_of[chunks_read(placement.chunks, found)])
                    order += [(step, (placement, n)) for n in numbers.tolist() if n in unseen]
                    unseen.difference_update(numbers.tolist())
                yield from self._shared(order)
                if not any(left.values()):
                    return
                yield (step := first + reads.done), None
            first = self._plan.steps_before(epoch + 1)

    def _shared(self, order: list[tuple[int, Slot]]) -> Iterator[tuple[int, Slot]]:
        """By step. Among one step's entries each rank starts elsewhere, so they share the work."""
        for _, alike in groupby(sorted(order, key=itemgetter(0)), itemgetter(0)):
            jobs = list(alike)
            start = len(jobs) * self._here.index(self._rank) // len(self._here)
            yield from jobs[start:] + jobs[:start]


def ranks_here(rank: int, ranks: int) -> range:
    """Those that share this machine's cache. With no word from a launcher, a rank is alone."""
    env = os.environ
    launchers = (
        ("WORLD_SIZE", env.get("LOCAL_WORLD_SIZE")),
        ("OMPI_COMM_WORLD_SIZE", env.get("OMPI_COMM_WORLD_LOCAL_SIZE")),
        ("SLURM_NTASKS", env.get("SLURM_NTASKS_PER_NODE")),
    )
    counts = [count for total, count in launchers if count and env.get(total) == str(ranks)]
    if counts and counts[0].isdigit():
        each = max(int(counts[0]), 1)
    else:
        each = ranks if env.get("MASTER_ADDR") in _LOOPBACK else 1
    first = rank - rank % each
    return range(first, min(first + each, ranks))
