"""The seam for work over shards: a plain function of one task, run here or in other processes."""

import os
import signal
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future
from dataclasses import dataclass
from itertools import islice
from pickle import PicklingError
from typing import TypeAlias, TypeVar

from catalog.jobs.cluster import Cluster, map_on_cluster
from loaders.errors import MachineError, ShardcatError
from loaders.settings import cores
from loaders.threads import Background, GoOn, ordered_map
from loaders.units import size_setting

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
_WORKER_BYTES = 500_000_000  # With shards of a few million rows.


@dataclass(frozen=True)
class Threads:
    """For work inside Arrow and numpy, which release the GIL. Threads start at once."""

    count: int


Workers: TypeAlias = Cluster | Threads | int


def choose_workers(
    workers: Cluster | int | None, tasks: int, size: int, threaded_bytes: int = 0
) -> Workers:
    """The number asked for. By default one per core, or one if the work is small.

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
    return max(1, min(workers, tasks))


def group_size(sizes: Sequence[int], workers: Workers) -> int:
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
    elif isinstance(workers, Threads):
        ahead = _TASKS_PER_WORKER * workers.count - 1
        yield from ordered_map(function, tasks, workers.count, ahead)
    elif workers == 1:
        yield from map(function, tasks)
    else:
        yield from _in_processes(function, iter(tasks), workers, at_once)


def _in_processes(
    function: Callable[[Task], Result], tasks: Iterator[Task], workers: int, at_once: int
) -> Generator[Result, None, None]:
    # Unlike multiprocessing, loky neither forks a threaded process nor reruns the user's script.
    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(workers, initializer=_serve, initargs=(os.getpid(),))
    running: deque[Future[list[Result]]] = deque()
    try:
        while group := list(islice(tasks, at_once)):
            running.append(pool.submit(_each, function, group))
            if len(running) >= _TASKS_PER_WORKER * workers:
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
    finally:
        pool.shutdown(kill_workers=True)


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
