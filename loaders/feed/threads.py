"""Run a BatchMaker over steps, in the caller or on threads.

Reading and decoding release the GIL, so threads serve them with nothing to hand over.
"""

import time
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Protocol

from loaders.feed.batches import BatchMaker, Results
from loaders.order.plan import Step

_MOST_STEPS = 128
_SLOW_STEP_SECONDS = 0.001


class Workers(Protocol):
    task_seconds: float
    """How long a task should take for its hand-over not to matter."""
    task_bytes: int = 16 << 20
    """About the most that a task of several steps may hold."""

    def run(self, tasks: Iterator[list[Step]]) -> Generator[Results]: ...

    def close(self) -> None:
        """Stop whatever outlives a pass."""
        return


def results_of(workers: Workers, steps: Iterator[Step]) -> Generator[tuple[list[Step], Results]]:
    """Steps go out in tasks that grow while they are quick. No batch depends on that."""
    sent: deque[list[Step]] = deque()
    size = 1

    def tasks() -> Iterator[list[Step]]:
        while task := list(islice(steps, size)):
            sent.append(task)
            yield task

    running = workers.run(tasks())
    try:
        for results in running:
            task = sent.popleft()
            ideal = workers.task_seconds * len(task) / max(results.seconds, 1e-6)
            ideal = min(ideal, workers.task_bytes * len(task) / max(results.nbytes, 1))
            size = max(1, min(int(ideal), 2 * size, _MOST_STEPS))
            yield task, results
    finally:
        running.close()


class InCaller(Workers):
    task_seconds = 0.002

    def __init__(self, maker: BatchMaker) -> None:
        self._maker = maker

    def run(self, tasks: Iterator[list[Step]]) -> Generator[Results]:
        for task in tasks:
            yield self._maker.make(task, lazily=True)


class Threads(Workers):
    task_seconds = 0.01

    def __init__(self, maker: BatchMaker, count: int, ahead: int | None) -> None:
        self._maker, self._count, self._most = maker, count, count * (ahead or 1)

    def run(self, tasks: Iterator[list[Step]]) -> Generator[Results]:
        pool = ThreadPoolExecutor(self._count, "shardcat")
        running: deque[Future[Results]] = deque()
        try:
            for task in tasks:
                running.append(pool.submit(self._maker.make, task))
                if len(running) > self._most:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            # `cancel_futures` fails where a pass is dropped as the interpreter exits.
            for future in running:
                future.cancel()
            pool.shutdown()


class Ahead(Workers):
    """One thread reads ahead, but only while the training loop leaves it the time.

    Where the loop asks for batches as fast as they come, the two would just contend for the GIL.
    """

    task_seconds = 0.002

    def __init__(self, maker: BatchMaker) -> None:
        self._maker = maker

    def run(self, tasks: Iterator[list[Step]]) -> Generator[Results]:
        task, coming, loop_is_slow = next(tasks, None), None, False
        with ThreadPoolExecutor(1, "shardcat") as pool:
            while task:
                results: Results = (
                    coming.result() if coming else self._maker.make(task, lazily=True)
                )
                rest = len(task) * _SLOW_STEP_SECONDS
                task = next(tasks, None)
                coming = pool.submit(self._maker.make, task) if task and loop_is_slow else None
                handed = time.perf_counter()
                yield results
                loop_is_slow = time.perf_counter() - handed > rest
