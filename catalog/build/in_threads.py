"""Decode the parts of one large file on threads, for a scan that takes their chunks in order.

The chunks are those that the scan would have made alone, and it draws all conclusions itself. So
the index does not depend on the threads. They only spare it the payload, by measuring that.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice

from catalog.build.measures import Measures
from loaders.formats.base import Chunk, Decode, Notes, Task
from loaders.threads import drawn_ahead, ordered_map

_AHEAD_BYTES = 48 << 20  # Of payload, for each thread.


class InThreads:
    def __init__(
        self, count: int, choices: Callable[[], Mapping[str, bool | None]], keeps: bool
    ) -> None:
        """`choices` says which fields are payload so far. With `keeps`, `stored` is wanted."""
        self._count, self._choices, self._keeps = count, choices, keeps

    def __call__(
        self, decode: Decode[Task, Notes], parts: Iterable[Task]
    ) -> Iterator[tuple[Chunk, Notes]]:
        each = (iter(decode(part)) for part in drawn_ahead(parts))
        yield from islice(first := next(each, iter(())), 1)  # It tells what is payload.
        for done, rest in ordered_map(self._start, chain([first], each), self._count, self._count):
            later = drawn_ahead(rest) if rest else ()
            while done:
                yield done.pop(0)
            yield from later

    def _start(
        self, part: Iterator[tuple[Chunk, Notes]]
    ) -> tuple[list[tuple[Chunk, Notes]], Iterator[tuple[Chunk, Notes]] | None]:
        """As much of a part as may be held, and the rest of it."""
        done, held = [], 0
        for chunk, notes in part:
            choices, values = self._choices(), chunk.values
            chunk.stored = chunk.stored if self._keeps else None
            held += sum(
                array.get_total_buffer_size()
                for name, array in values.items()
                if chunk.stored or (choices.get(name) is None and array.null_count < len(array))
            )
            values |= {n: Measures(values[n]).without_values() for n in filter(choices.get, values)}
            done.append((chunk, notes))
            if held > _AHEAD_BYTES:
                return done, part
        return done, None
