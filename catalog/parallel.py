"""The seam for work over shards: a plain function of one task, run here or in other processes."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Future
from pickle import PicklingError
from typing import TypeVar

from catalog.cluster import Cluster, map_on_cluster
from loaders.errors import ShardcatError
from loaders.sources import cores

Task = TypeVar("Task")
Result = TypeVar("Result")

# Starting a pool takes about half a second, in which one process gets through this much.
_POOL_BYTES = 64 << 20
_BYTES_PER_TASK = 64 << 10


def choose_workers(workers: Cluster | int | None, tasks: int, size: int) -> Cluster | int:
    """The number asked for. By default one per core, or one if the work is small."""
    if isinstance(workers, Cluster):
        return workers if tasks else 1
    if workers is None:
        workers = min(cores(), 32) if size + tasks * _BYTES_PER_TASK > _POOL_BYTES else 1
    return max(1, min(workers, tasks))


def map_shards(
    function: Callable[[Task], Result], tasks: Iterable[Task], workers: Cluster | int
) -> Generator[Result, None, None]:
    """Results in the order of `tasks`, which is consumed only a little ahead of them.

    Closing the generator stops the workers.
    """
    if isinstance(workers, Cluster):
        yield from map_on_cluster(function, tasks, workers)
        return
    if workers == 1:
        yield from map(function, tasks)
        return
    # Unlike multiprocessing, loky neither forks a threaded process nor reruns the user's script.
    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(workers, initializer=_serve, initargs=(os.getpid(),))
    running: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            running.append(pool.submit(function, task))
            if len(running) >= 3 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    except BrokenExecutor as error:
        raise ShardcatError(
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


def _serve(parent: int) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
