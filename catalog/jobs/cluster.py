"""Work over shards on a Ray cluster. Every node needs shardcat, and access to the shards."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

from loaders.errors import ShardcatError, UsageError, reason

Task = TypeVar("Task")
Result = TypeVar("Result")

_RETRIES = 3


@dataclass(frozen=True)
class Cluster:
    address: str
    """As `ray.init` takes it. `local` starts Ray on this machine."""
    workers: int | None = None
    gpus: float = 0
    """For each task."""


def cluster_or_workers(
    ray: str | None, workers: int | None, gpus: float = 0
) -> Cluster | int | None:
    if ray is None and gpus:
        raise UsageError("--gpus asks a Ray cluster for GPUs. For this machine's, use --workers 1.")
    if gpus < 0:
        raise UsageError(f"--gpus is {gpus}. Give the GPUs for each task, such as 1 or 0.5.")
    if workers is not None and workers < 1:
        raise UsageError(f"workers is {workers}. Give 1 or more; 1 runs in this process.")
    return workers if ray is None else Cluster(ray, workers, gpus)


def map_on_cluster(
    function: Callable[[Task], Result], tasks: Iterable[Task], cluster: Cluster
) -> Generator[Result, None, None]:
    """Results in order, with a bounded number in flight. A lost worker's task is run again."""
    ray, is_ours = _connect(cluster.address)
    running: deque[Any] = deque()
    try:
        # `max_calls=0` keeps a GPU worker, and so its model, for the next task.
        options = {"num_gpus": cluster.gpus, "max_retries": _RETRIES, "max_calls": 0}
        remote, work = ray.remote(**options)(_run), ray.put(function)
        limits = {
            name: value for name, value in os.environ.items() if name.startswith("SHARDCAT_MAX_")
        }
        resources = ray.cluster_resources()
        if cluster.gpus > resources.get("GPU", 0):
            raise ShardcatError(f"The cluster at {cluster.address} has too few GPUs. Lower --gpus.")
        for task in tasks:
            running.append(remote.remote(work, task, limits))
            if len(running) >= (cluster.workers or max(4, 3 * int(resources.get("CPU", 1)))):
                yield _unwrapped(ray.get(running.popleft()))
        while running:
            yield _unwrapped(ray.get(running.popleft()))
    except ray.exceptions.RayError as error:
        raise ShardcatError(
            f"Ray failed to run a task: {reason(getattr(error, 'cause', error))}. Finished shards "
            "are kept: check the cluster, and run the command again."
        ) from error
    finally:
        for reference in running:
            ray.cancel(reference)
        if is_ours:
            ray.shutdown()


def _connect(address: str) -> tuple[Any, bool]:
    """Ray, and whether it was connected here rather than by the caller's program."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == "local":
        # Despite its name, this keeps Ray on loopback on every system. It is read at import.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    try:
        import ray
    except ImportError:
        raise ShardcatError("--ray needs Ray. Install it with `pip install ray`.") from None
    if ray.is_initialized():
        return ray, False
    try:
        own = {"include_dashboard": False} if address == "local" else {}
        with without_api_server():
            ray.init(address, log_to_driver=False, logging_level="ERROR", **own)
    except (OSError, ValueError, RuntimeError) as error:
        raise ShardcatError(
            f"Cannot reach Ray at {address}: {reason(error)}. Check --ray."
        ) from error
    return ray, True


def without_api_server() -> AbstractContextManager[object]:
    """A head node started in this block has no API server, which tasks do not need.

    It asks cloud metadata addresses where it is, even with the dashboard and usage statistics
    off, and Ray has no setting to leave it out.
    """
    from unittest import mock

    return mock.patch("ray._private.node.Node.start_api_server", create=True)


def _run(
    function: Callable[[Any], Any], task: Any, limits: dict[str, str]
) -> tuple[Any, ShardcatError | None]:
    """A user's error comes back as a value, since Ray would wrap it in a traceback."""
    os.environ.update(limits)
    try:
        return function(task), None
    except ShardcatError as error:
        return None, error


def _unwrapped(outcome: tuple[Result, ShardcatError | None]) -> Result:
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]
