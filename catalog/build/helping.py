"""Decode the parts of one large file on several workers, for a scan that takes them in order.

The chunks are those that the scan would have made alone, and it draws all conclusions itself. So
the index does not depend on the workers. They only spare it the payload, by measuring that.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice, repeat, takewhile

from catalog.build.measures import Measures
from catalog.jobs.pool import Team
from loaders.formats.base import Chunk, Decode, Notes, Task
from loaders.threads import ordered_map

Choices = Mapping[str, bool | None]
"""By field: whether it is payload, as far as the chunks so far have told."""

_AHEAD_BYTES = 48 << 20  # Of payload, for each thread.


class Helping:
    def __init__(self, team: Team, choices: Callable[[], Choices], keeps: bool) -> None:
        """With `keeps`, chunks keep what they have `stored`."""
        self._team, self._choices, self._keeps = team, choices, keeps

    def in_processes(
        self, decode: Decode[Task, Notes], tasks: Iterable[Task]
    ) -> Iterator[tuple[Chunk, Notes]]:
        tasks = iter(tasks)
        yield from chain.from_iterable(map(decode, islice(tasks, 1)))  # It tells what is payload.
        jobs = ((self._choices(), task) for task in tasks)
        yield from chain.from_iterable(self._team.map(partial(_measured, decode), jobs))

    def in_threads(
        self, decode: Decode[Task, Notes], tasks: Iterable[Task]
    ) -> Iterator[tuple[Chunk, Notes]]:
        parts = (iter(decode(task)) for task in tasks)
        yield from islice(first := next(parts, iter(())), 1)  # It tells what is payload.
        count = self._team.count
        for done, rest in ordered_map(self._start, chain([first], parts), count, count):
            # One thread goes on with a part that was too large to hold.
            later = ordered_map(partial(next, rest), repeat(None), 1, 1) if rest else iter(())
            while done:
                yield done.pop(0)
            yield from filter(None, takewhile(bool, later))

    def _start(
        self, part: Iterator[tuple[Chunk, Notes]]
    ) -> tuple[list[tuple[Chunk, Notes]], Iterator[tuple[Chunk, Notes]] | None]:
        """As much of a part as may be held, and the rest of it."""
        done, held = [], 0
        for chunk, notes in part:
            choices = self._choices()
            chunk.stored = chunk.stored if self._keeps else None
            held += sum(
                array.get_total_buffer_size()
                for name, array in chunk.values.items()
                if chunk.stored or (choices.get(name) is None and array.null_count < len(array))
            )
            done.append((_without_payload(chunk, choices), notes))
            if held > _AHEAD_BYTES:
                return done, part
        return done, None


def _measured(decode: Decode[Task, Notes], job: tuple[Choices, Task]) -> list[tuple[Chunk, Notes]]:
    return [(_without_payload(chunk, job[0]), notes) for chunk, notes in decode(job[1])]


def _without_payload(chunk: Chunk, choices: Choices) -> Chunk:
    for name in filter(choices.get, chunk.values):
        chunk.values[name] = Measures(chunk.values[name]).without_values()
    return chunk
