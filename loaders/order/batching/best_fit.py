"""Best-fit decreasing on a histogram. Bins that hold the same lengths are filled together."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple


class Bins(NamedTuple):
    """`number` bins that are alike. Each has `copies` items of `kind`, and what `rest` has."""

    number: int
    kind: int = -1
    copies: int = 0
    rest: "Bins | None" = None

    def kinds(self) -> list[int]:
        """Of one bin's items."""
        found: list[int] = []
        bins: Bins | None = self
        while bins is not None:
            found += [bins.kind] * bins.copies
            bins = bins.rest
        return found[::-1]


def best_fit(items: Iterable[tuple[int, int, int]], room: int) -> list[Bins]:
    """`items` are (kind, length, count), longest first, with lengths from 1 to `room`."""
    by_room: dict[int, list[Bins]] = defaultdict(list)
    rooms: list[int] = []

    def put(bins: Bins, left: int) -> None:
        if bins.number:
            if not by_room[left]:
                insort(rooms, left)
            by_room[left].append(bins)

    for kind, length, count in items:
        while count:
            if is_open := (at := bisect_left(rooms, length)) < len(rooms):
                bins = by_room[left := rooms[at]].pop()
                if not by_room[left]:
                    del rooms[at]
            else:
                bins, left = Bins(count), room
            # A bin that has taken one is still the tightest, and so takes all that fit.
            copies = min(left // length, count)
            filled = min(bins.number, count // copies)
            put(Bins(filled, kind, copies, bins), left - copies * length)
            if is_open:
                put(bins._replace(number=bins.number - filled), left)
            count -= filled * copies
    return [bins for left in rooms for bins in by_room[left]]
