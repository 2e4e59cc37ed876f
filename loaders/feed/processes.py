"""Run a BatchMaker in persistent worker processes. They are for users' own Python code."""

import io
import pickle
import signal
import traceback
import weakref
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from loaders.arrays.columns import Allocate, Array
from loaders.errors import ShardcatError
from loaders.feed.batches import BatchMaker, Results
from loaders.feed.threads import Workers
from loaders.order.plan import Step

_PIPE_BYTES = 256 << 10
_TASKS_EACH = 2
# A worker may be filling a block for each of its tasks while the loader copies from one more.
_BLOCKS_EACH = _TASKS_EACH + 1


class Processes(Workers):
    """torch's DataLoader starts, watches and stops the processes. They outlast a pass."""

    task_seconds = 0.05
    task_bytes = 2 << 20  # Shared memory is often scarce: Docker gives 64 MB.

    def __init__(self, maker: BatchMaker, count: int, allocate: Allocate) -> None:
        """`allocate` gives the memory that large tensors are copied to."""
        self._feed, self._allocate = _Feed(), allocate
        # torch maps a block that arrives again only if the last mapping of it is gone.
        self._blocks: deque[torch.Tensor] = deque(maxlen=count * _BLOCKS_EACH)
        self._loader: DataLoader[Any] = DataLoader(
            _Service(maker),
            batch_size=None,
            sampler=self._feed,
            num_workers=count,
            prefetch_factor=_TASKS_EACH,
            collate_fn=_unchanged,
            persistent_workers=True,
            worker_init_fn=_ignore_interrupts,
            generator=torch.Generator(),  # Or it would draw from the training loop's.
        )

    def run(self, tasks: Iterator[list[Step]]) -> Generator[Results]:
        self._feed.tasks = tasks
        try:
            for pickled, sizes, shared in self._started():
                results = pickle.loads(
                    pickled, buffers=self._copies(shared, sizes) if sizes else ()
                )
                results.nbytes = max(results.nbytes, len(pickled) + sum(sizes))
                yield results
        except (Exception, KeyboardInterrupt):
            # A worker has died, or a message is half read. The next pass starts new ones.
            self.close()
            raise

    def _copies(self, shared: torch.Tensor, sizes: list[int]) -> list[Array]:
        self._blocks.append(shared)
        copies = [self._allocate((size,)) for size in sizes]
        for copy, part in zip(copies, np.split(shared.numpy(), np.cumsum(sizes)), strict=False):
            copy[:] = part
        return copies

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
        self._blocks.clear()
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

    def __init__(self, maker: BatchMaker) -> None:
        self._maker = maker
        self._blocks: deque[torch.Tensor] = deque()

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
        shared = self._next_block(total := sum(sizes))
        np.concatenate([np.frombuffer(b, np.uint8) for b in large], out=shared.numpy()[:total])
        return out.getvalue(), sizes, shared

    def _next_block(self, size: int) -> torch.Tensor:
        """Blocks are used in turn: a new one's pages would cost more than the copy into them."""
        block = self._blocks.popleft() if len(self._blocks) == _BLOCKS_EACH else None
        if block is None or len(block) < size:
            storage = torch.UntypedStorage._new_shared(size)  # type: ignore[no-untyped-call]
            block = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        self._blocks.append(block)
        return block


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
