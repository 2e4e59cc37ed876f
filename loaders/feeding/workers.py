"""Run a Maker over steps: in the caller, on threads, or in persistent worker processes.

Reading and decoding release the GIL, so threads serve them with nothing to hand over. Processes
are for users' own Python code.
"""

import io
import pickle
import signal
import time
import traceback
import weakref
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from loaders.errors import ShardcatError
from loaders.feeding.maker import Maker, Results
from loaders.order.plan import Step

_MOST_STEPS = 128
_SHARED_BYTES = 16 << 20
_SLOW_STEP_SECONDS = 0.001
_PIPE_BYTES = 256 << 10


class Workers(Protocol):
    task_seconds: float
    """How long a task should take for its hand-over not to matter."""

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
            ideal = min(ideal, _SHARED_BYTES * len(task) / max(results.shared_bytes, 1))
            size = max(1, min(int(ideal), 2 * size, _MOST_STEPS))
            yield task, results
    finally:
        running.close()


class InCaller(Workers):
    task_seconds = 0.002

    def __init__(self, maker: Maker) -> None:
        self._maker = maker

    def run(self, tasks: Iterator[list[Step]]) -> Generator[Results]:
        for task in tasks:
            yield self._maker.make(task, lazily=True)


class Threads(Workers):
    task_seconds = 0.01

    def __init__(self, maker: Maker, count: int) -> None:
        self._maker, self._count = maker, count

    def run(self, tasks: Iterator[list[Step]]) -> Generator[Results]:
        pool = ThreadPoolExecutor(self._count, "shardcat")
        running: deque[Future[Results]] = deque()
        try:
            for task in tasks:
                running.append(pool.submit(self._maker.make, task))
                if len(running) > self._count:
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

    def __init__(self, maker: Maker) -> None:
        self._maker = maker

    def run(self, tasks: Iterator[list[Step]]) -> Generator[Results]:
        task, coming, loop_is_slow = next(tasks, None), None, False
        with ThreadPoolExecutor(1, "shardcat") as pool:
            while task:
                results: Results = coming.result() if coming else self._maker.make(task, True)
                rest = len(task) * _SLOW_STEP_SECONDS
                task = next(tasks, None)
                coming = pool.submit(self._maker.make, task) if task and loop_is_slow else None
                handed = time.perf_counter()
                yield results
                loop_is_slow = time.perf_counter() - handed > rest


class Processes(Workers):
    """torch's DataLoader starts, watches and stops the processes. They outlast a pass."""

    task_seconds = 0.05

    def __init__(self, maker: Maker, count: int) -> None:
        self._feed = _Feed()
        self._loader: DataLoader[Any] = DataLoader(
            _Service(maker),
            batch_size=None,
            sampler=self._feed,
            num_workers=count,
            collate_fn=_unchanged,
            persistent_workers=True,
            worker_init_fn=_ignore_interrupts,
            generator=torch.Generator(),  # Or it would draw from the training loop's.
        )

    def run(self, tasks: Iterator[list[Step]]) -> Generator[Results]:
        self._feed.tasks = tasks
        try:
            for pickled, sizes, shared in self._started():
                blocks = np.split(shared.numpy(), np.cumsum(sizes)[:-1]) if sizes else []
                # Copies, so that a batch that is kept holds no shared memory and no descriptor.
                yield pickle.loads(pickled, buffers=[block.copy() for block in blocks])
        except (Exception, KeyboardInterrupt):
            # A worker has died, or a message is half read. The next pass starts new ones.
            self.close()
            raise

    def _started(self) -> Any:
        is_new = self._loader._iterator is None
        running: Any = iter(self._loader)
        if is_new:
            # Collected with it in a cycle, the queues would close before it could tell the
            # workers to stop, and it would wait seconds for each.
            weakref.finalize(running, _unchanged, running._index_queues)
        return running

    def close(self) -> None:
        running: Any = self._loader._iterator
        self._loader._iterator = None
        if running is not None:
            running._shutdown_workers()


class _Feed:
    tasks: Iterator[list[Step]]

    def __iter__(self) -> Iterator[list[Step]]:
        return self.tasks


def _ignore_interrupts(worker: int) -> None:
    """Ctrl-C reaches the whole process group, but the training loop may catch it and go on."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _unchanged(value: Any) -> Any:
    return value


class _Service(Dataset[Any]):
    """In a worker: make a task's batches, and put all their large tensors in one shared block."""

    def __init__(self, maker: Maker) -> None:
        self._maker = maker

    def __getitem__(self, task: Any) -> tuple[bytes, list[int], torch.Tensor | None]:
        results = self._maker.make(task)
        for made in results.made:
            made.error = made.error and _portable(made.error)
        large: list[memoryview] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes >= _PIPE_BYTES:
                large.append(buffer.raw())
            return buffer.raw().nbytes < _PIPE_BYTES

        _Pickler(out := io.BytesIO(), 5, buffer_callback=in_band).dump(results)
        sizes = [block.nbytes for block in large]
        if not large:
            return out.getvalue(), sizes, None
        storage = torch.UntypedStorage._new_shared(sum(sizes))  # type: ignore[no-untyped-call]
        shared = torch.empty(0, dtype=torch.uint8).set_(storage)
        np.concatenate([np.frombuffer(block, np.uint8) for block in large], out=shared.numpy())
        return out.getvalue(), sizes, shared


class _Pickler(pickle.Pickler):
    """Sends tensors as arrays. torch's own way costs a file descriptor for each."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.requires_grad:
            return NotImplemented
        try:
            return torch.from_numpy, (value.numpy(),)
        except (TypeError, RuntimeError):
            return NotImplemented


def _portable(error: Exception) -> Exception:
    """The error with its traceback as a note, in a form that survives pickling."""
    if isinstance(error, ShardcatError):
        return error
    trace = "".join(traceback.format_exception(error))
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(f"In a loader worker:\n{trace}")
    return copy
