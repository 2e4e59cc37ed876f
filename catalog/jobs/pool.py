"""The seam for work over shards: a plain function of one task, run here or in other processes."""

import os
import signal
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from operator import itemgetter
from pickle import PicklingError
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from catalog.jobs.cluster import Cluster, map_on_cluster
from loaders.errors import MachineError, ShardcatError
from loaders.settings import cores
from loaders.threads import Background, GoOn, ordered_map
from loaders.units import size_setting

if TYPE_CHECKING:
    from loaders.read.scan import Shard

Task = TypeVar("Task")
Result = TypeVar("Result")

# Starting a pool takes about half a second, in which one process gets through this much.
_POOL_BYTES = 64 << 20
_BYTES_PER_TASK = 64 << 10
# With smaller files the time goes to Python, and with more data a pool's start no longer shows.
_THREADED_TASK_BYTES = 1 << 20
THREADED_BYTES = {".parquet": 8 << 30, ".tar": 2 << 30}
_TASKS_PER_WORKER = 3
_GROUP_TASKS, _GROUP_BYTES = 64, 8 << 20
_RANGE_BYTES = 4 << 20  # The least of a shard that is worth a worker.
_WORKER_BYTES = 500_000_000  # With shards of a few million rows.


@dataclass(frozen=True)
class Threads:
    """For work inside Arrow and numpy, which release the GIL. Threads start at once."""

    count: int


Workers: TypeAlias = Cluster | Threads | int


def choose_workers(
    workers: Cluster | int | None, tasks: int, size: int, threaded_bytes: int = 0, ranges: int = 0
) -> Workers:
    """The number asked for, up to one for each task or each of the `ranges` that they divide into.

    By default there is one per core, or one if the work is small.
    They are threads if the work is less than `threaded_bytes`. SHARDCAT_MEMORY_LIMIT lowers the
    default, since each worker holds a shard, and its results wait for the one that commits.
    """
    if isinstance(workers, Cluster):
        return workers if tasks else 1
    if workers is None:
        limit = size_setting("SHARDCAT_MEMORY_LIMIT")
        most = min(cores(), 32, max(limit // _WORKER_BYTES, 2) if limit else 32)
        workers = most if size + tasks * _BYTES_PER_TASK > _POOL_BYTES else 1
        if workers > 1 and _THREADED_TASK_BYTES * tasks < size < threaded_bytes:
            return Threads(workers)
    return max(1, min(workers, ranges or tasks))


def _group_size(sizes: Sequence[int], workers: Workers) -> int:
    """How many tasks of these sizes to send together, as a message costs more than a small one."""
    if not isinstance(workers, int):
        return 1
    for_balance = len(sizes) // (4 * _TASKS_PER_WORKER * workers)
    return max(1, min(_GROUP_TASKS, _GROUP_BYTES // max([1, *sizes]), for_balance))


def map_shards(
    function: Callable[[Task], Result], tasks: Iterable[Task], workers: Workers, at_once: int = 1
) -> Generator[Result, None, None]:
    """Results in the order of `tasks`, which is consumed only a little ahead of them.

    Closing the generator stops the workers. A process is sent `at_once` tasks together.
    """
    if isinstance(workers, Cluster):
        yield from map_on_cluster(function, tasks, workers)
    elif workers == 1:
        yield from map(function, tasks)
    else:
        with closing(Team(workers)) as team:
            yield from team.map(function, tasks, at_once)


def map_dividing(
    function: Callable[[Task, "Team | None"], Result],
    tasks: Iterable[Task],
    sizes: Sequence[int],
    asked: Cluster | int | None,
    can_divide: Callable[[int], bool],
    threaded_bytes: int = 0,
    in_groups: bool = False,
) -> Generator[Result, None, None]:
    """`map_shards`, but a task that is more than one worker's share is shared among them all.

    Its `function` then runs in the caller, and gets the team. `can_divide` takes a task's number.
    """
    ranges = [max(size // _RANGE_BYTES, 1) for size in sizes]
    ranges = [count if count > 1 and can_divide(at) else 1 for at, count in enumerate(ranges)]
    workers = choose_workers(asked, len(sizes), total := sum(sizes), threaded_bytes, sum(ranges))
    at_once = _group_size(sizes, workers) if in_groups else 1
    if isinstance(workers, Cluster) or workers == 1:
        yield from map_shards(partial(_alone, function), tasks, workers, at_once)
        return
    with closing(Team(workers)) as team:
        share = total / team.count
        shared = (count > 1 and size > share for count, size in zip(ranges, sizes, strict=True))
        for is_shared, some in groupby(zip(shared, tasks, strict=True), itemgetter(0)):
            if is_shared:
                yield from (function(task, team) for _, task in some)
            else:
                yield from team.map(partial(_alone, function), map(itemgetter(1), some), at_once)


def map_rows(
    function: Callable[[Task, "Team | None"], Result],
    tasks: Iterable[Task],
    shards: Sequence["Shard"],
    asked: Cluster | int | None,
) -> Generator[Result, None, None]:
    """`map_dividing`, where each task reads the rows of one of these shards."""
    sizes = [shard.size for shard in shards]
    return map_dividing(function, tasks, sizes, asked, lambda at: shards[at].is_divisible)


def _alone(function: Callable[[Task, None], Result], task: Task) -> Result:
    return function(task, None)


class Team:
    """This machine's workers. Processes start at their first task, and last until `close`."""

    def __init__(self, workers: Threads | int) -> None:
        self._are_threads = isinstance(workers, Threads)
        self.count = workers.count if isinstance(workers, Threads) else workers
        self._pool: Any = None

    def map(
        self, function: Callable[[Task], Result], tasks: Iterable[Task], at_once: int = 1
    ) -> Generator[Result, None, None]:
        if self._are_threads:
            return ordered_map(function, tasks, self.count, _TASKS_PER_WORKER * self.count - 1)
        return self._in_processes(function, iter(tasks), at_once)

    def spans(self, rows: int, size: int, step: int) -> list[range]:
        """A range of a shard's rows for each worker. Each starts at a multiple of `step`."""
        count = max(1, min(self.count, size // _RANGE_BYTES))
        each = -(-rows // (count * step)) * step
        return [range(rows)[start : start + each] for start in range(0, rows, each)]

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(kill_workers=True)

    def _in_processes(
        self, function: Callable[[Task], Result], tasks: Iterator[Task], at_once: int
    ) -> Generator[Result, None, None]:
        # Unlike multiprocessing, loky neither forks with threads nor reruns the user's script.
        from loky import ProcessPoolExecutor

        self._pool = self._pool or ProcessPoolExecutor(
            self.count, initializer=_serve, initargs=(os.getpid(),)
        )
        running: deque[Future[list[Result]]] = deque()
        try:
            while group := list(islice(tasks, at_once)):
                running.append(self._pool.submit(_each, function, group))
                if len(running) >= _TASKS_PER_WORKER * self.count:
                    yield from running.popleft().result()
            while running:
                yield from running.popleft().result()
        except BrokenExecutor as error:
            raise MachineError(
                "A worker process died, perhaps for lack of memory. Finished shards are kept: "
                "run the command again with fewer --workers."
            ) from error
        except PicklingError as error:
            raise ShardcatError(
                "The work cannot be sent to other processes, as it holds something that does not "
                "pickle. Pass --workers 1, or give a class for each worker to make."
            ) from error


def _each(function: Callable[[Task], Result], tasks: list[Task]) -> list[Result]:
    return [function(task) for task in tasks]


def _serve(parent: int) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch(go_on: GoOn) -> None:
        while os.getppid() == parent:
            go_on()
            time.sleep(0.5)
        os._exit(1)

    Background(watch)
