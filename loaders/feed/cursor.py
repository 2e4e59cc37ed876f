"""A rank's place in the plan: the one counter that resuming needs."""

import logging
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import torch.distributed

from loaders.errors import ShardcatError, UsageError
from loaders.order import state as states
from loaders.order.plan import Plan, Step
from loaders.order.rules import VERSION, Batching, Options, Shuffle
from loaders.read.handle import Handle
from loaders.units import whole_number

_ACCELERATE_SHARDERS = ("BatchSamplerShard.", "IterableDatasetShard.", "DataLoaderDispatcher.")


class Cursor:
    def __init__(
        self,
        handle: Handle,
        batch_size: int,
        shuffle: Shuffle,
        seed: int,
        batching: Batching,
        drop_last: bool,
        rank: int | None,
        world_size: int | None,
    ) -> None:
        self._handle, self._batch_size = handle, whole_number("batch_size", batch_size)
        self._rules = shuffle, whole_number("seed", seed, -(2**63)), batching, bool(drop_last)
        self._version = VERSION
        self._given = rank, world_size
        self._plan: Plan | None = None
        self.epoch = self.step = 0
        self._restored = self._pinned = False
        self.refresh()

    def refresh(self) -> Plan:
        """The plan. Ranks are looked up anew, since frameworks often start them late."""
        self.rank, self.ranks = _ranks(*self._given, provisional=True)
        options = Options(self._batch_size * self.ranks, *self._rules, self._version)
        if self._plan is None or self._plan.options != options:
            if self._plan is not None and self.step:
                states.check_same(self._plan.options, options)
            self._plan = Plan(self._handle.reader.manifest, options)
        return self._plan

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_plan": None}

    @property
    def may_pad(self) -> bool:
        return self.refresh().smallest_batch < self.ranks

    def steps(self, endless: bool) -> Iterator[Step]:
        """The steps from here on. Only `delivered` moves the cursor."""
        plan = self.refresh()
        if self.ranks > 1:
            _ranks(*self._given, provisional=False)
            _refuse_second_sharding()
        elif self._given == (None, None):
            _warn_of_other_launchers()
        if self.step >= plan.steps and not self._pinned:
            self.finish()
        self._pinned = False
        first, step, rank, ranks = self.epoch, self.step, self.rank, self.ranks
        epochs = count(first) if endless else [first]
        return (s for e in epochs for s in plan.walk(e, step if e == first else 0, rank, ranks))

    def delivered(self, step: Step) -> None:
        self.epoch, self.step, self._restored = step.epoch, step.number + 1, False

    def rewind(self) -> None:
        """Back to the start of an epoch left unfinished, unless that place was restored."""
        if not self._restored and self.step < self.refresh().steps:
            self.step = 0

    def finish(self) -> None:
        self.epoch, self.step, self._restored = self.epoch + 1, 0, False

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number("epoch", epoch, 0)
        if epoch != self.epoch or not self._restored:
            self.epoch, self.step, self._restored = epoch, 0, False
        # Asked for by number, a restored epoch that was complete is empty, not skipped.
        self._pinned = True

    def state(self) -> dict[str, Any]:
        plan = self.refresh()
        return states.save_state(plan.manifest, plan.options, self.epoch, self.step)

    def restore(self, state: Mapping[str, Any]) -> None:
        plan = self.refresh()
        options, epoch, step = states.read_state(state, plan.manifest)
        states.check_same(options, plan.options)
        if step > plan.steps:
            raise ShardcatError(f"The loader state is at step {step:,} of only {plan.steps:,}.")
        self._version = options.version  # A run goes on in the order that it began in.
        self.epoch, self.step, self._restored, self._pinned = epoch, step, True, False


def _ranks(rank: int | None, world_size: int | None, provisional: bool) -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        found = torch.distributed.get_rank(), torch.distributed.get_world_size()
    else:
        found = int(os.environ.get("RANK") or -1), int(os.environ.get("WORLD_SIZE") or 1)
    size = whole_number("world_size", found[1] if world_size is None else world_size)
    if provisional and rank is None and found[0] < 0 and "LOCAL_RANK" in os.environ:
        # Lightning's launcher sets no RANK. Its process group starts before any batch is drawn.
        rank = 0
    if rank is None and size > 1 and found[0] < 0:
        raise UsageError(
            f"The world size is {size}, but no rank is known. "
            "Pass rank=, or start torch.distributed first."
        )
    if rank is None:
        rank = found[0] if size > 1 else 0
    if whole_number("rank", rank, 0) >= size:
        raise UsageError(f"rank is {rank}, but world_size is {size}. Ranks count from 0.")
    return int(rank), size


def _warn_of_other_launchers() -> None:
    if "WORLD_SIZE" in os.environ or (
        torch.distributed.is_available() and torch.distributed.is_initialized()
    ):
        return
    # SLURM_NTASKS is set for a whole job, also where only one process runs.
    for name in "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE":
        if os.environ.get(name, "1") not in ("", "0", "1"):
            logging.getLogger("shardcat").warning(
                "%s is %s, but each of those tasks gets all batches, as rank 0 of 1. Start "
                "torch.distributed first, or pass rank= and world_size=.",
                name,
                os.environ[name],
            )
            return


def _refuse_second_sharding() -> None:
    """Accelerate's wrappers leave no mark on what they wrap, but they are among its callers."""
    callers = (frame.f_code.co_qualname for frame, _ in traceback.walk_stack(sys._getframe()))
    if any(name.startswith(_ACCELERATE_SHARDERS) for name in callers):
        raise UsageError(
            "Accelerate is sharding batches that are sharded already, which would skip rows. "
            "Iterate a loaders.Loader with no DataLoader around it, or give it to "
            "loaders.trainer.Trainer as train_dataset."
        )
