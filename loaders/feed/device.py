"""Move batches to a device. For CUDA, from pinned memory on a stream of their own."""

import copy
from collections import deque
from collections.abc import Callable, Generator, Iterator, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from loaders.arrays.columns import Array
from loaders.errors import RowError, UsageError, reason
from loaders.feed.batches import StepResult
from loaders.feed.gpu_jpeg import JpegStage
from loaders.order.plan import Step

Delivery = tuple[Step, StepResult]


def checked_device(device: str | int | torch.device) -> torch.device:
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device is {device!r}: {reason(error)}.") from error
    if chosen.type == "cuda" and not torch.cuda.is_available():
        raise UsageError(f"device is {device!r}, but torch finds no GPU. Leave device out.")
    if chosen.type == "cuda" and (chosen.index or 0) >= (count := torch.cuda.device_count()):
        raise UsageError(f"device is {device!r}, but torch finds {count} GPUs, counted from 0.")
    return chosen


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """The same structure with every tensor changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, PackedSequence):  # Its batch sizes must stay on the CPU.
        data, sizes, *orders = value
        return PackedSequence(change(data), sizes, *map_tensors(orders, change))
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        changed.update({key: map_tensors(item, change) for key, item in value.items()})
        return changed
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {str, bytes, int, float}:
        items = [map_tensors(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in fields(value):
            object.__setattr__(record, field.name, map_tensors(getattr(value, field.name), change))
        return record
    return value


def moved(
    deliveries: Iterator[Delivery], device: torch.device, jpegs: JpegStage | None
) -> Generator[Delivery]:
    if device.type == "cuda":
        yield from _one_ahead(deliveries, device, jpegs)
        return
    for step, made in deliveries:
        made.batch = map_tensors(made.batch, lambda tensor: tensor.to(device))
        yield step, made


def pinned_bytes(shape: tuple[int, ...]) -> Array:
    """Memory that a GPU copies from directly. torch hands the same blocks out again."""
    return torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


def _one_ahead(
    deliveries: Iterator[Delivery], device: torch.device, jpegs: JpegStage | None
) -> Iterator[Delivery]:
    """A thread puts the next batch on the device while the training loop launches its kernels."""
    stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    device = stream.device  # A bare "cuda" would follow the current device, which may change.

    def upload(step: Step, made: StepResult) -> Delivery:
        # The sources are kept until the copies have run, or a decoder could be given their memory.
        sources = made.batch
        made.batch = map_tensors(sources, lambda tensor: tensor.to(device, non_blocking=True))
        if jpegs and made.error is None:
            try:
                made.batch = jpegs(made.batch, device)
            except RowError as error:
                made.error = error
        # A blocking event sleeps. The stream's own `synchronize` would spin on a core.
        done = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        stream.record_event(done).synchronize()
        return step, made

    def claimed(uploading: Future[Delivery]) -> Delivery:
        step, made = uploading.result()
        # Or a tensor's memory could go to a later copy while the step is still reading it.
        current = torch.cuda.current_stream(device)
        map_tensors(made.batch, lambda tensor: tensor.record_stream(current))
        return step, made

    started: deque[Future[Delivery]] = deque()
    with ThreadPoolExecutor(1, "shardcat", torch.cuda.set_stream, (stream,)) as pool:
        for step, made in deliveries:
            # Here, not on the thread: a collate_fn may write the next batch over this one.
            made.batch = map_tensors(made.batch, _pinned)
            started.append(pool.submit(upload, step, made))
            if len(started) > 1:
                yield claimed(started.popleft())
        if started:
            yield claimed(started.pop())


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cuda:
        return tensor
    # Pinning keeps strides, and so cannot take an expanded tensor.
    return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()
