"""`catalog trace`: the samples of a step and the steps of a sample, from the plan alone."""

import json
import os
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from loaders import storage
from loaders.arrays.columns import Array
from loaders.errors import ShardcatError, UsageError, reason
from loaders.manifest.file import Manifest
from loaders.order.plan import Plan
from loaders.order.state import read_state
from loaders.storage import paths
from loaders.units import whole_number

_ROWS_AT_ONCE = 1 << 16


def trace(
    manifest: Manifest,
    state: Mapping[str, Any] | str | os.PathLike[str],
    step: int | None,
    sample: int | None,
    world_size: int,
) -> list[dict[str, Any]]:
    """Steps count from 0 at the run's start, up to the end of the saved epoch."""
    if (step is None) == (sample is None):
        raise UsageError("Give exactly one of --step and --sample.")
    saved = state if isinstance(state, Mapping) else _load(paths.absolute(state))
    options, last_epoch, _ = read_state(saved, manifest)
    if options.global_batch_size % whole_number("--world-size", world_size):
        raise UsageError(
            f"--world-size is {world_size}, which does not divide the run's global batch of "
            f"{options.global_batch_size:,}. Give the number of ranks that it ran on."
        )
    plan = Plan(manifest, options)
    end = (last_epoch + 1) * plan.steps
    if step is not None:
        if whole_number("--step", step, 0) >= end:
            raise ShardcatError(
                f"--step is {step:,}, but the saved epoch ends with step {end - 1:,}. "
                "Steps count from 0. For a later one, give a later state."
            )
        return list(_rows(plan, int(step), world_size))
    wanted = manifest.table()["sample_id"].to_numpy() == whole_number("--sample", sample, 0)
    if not wanted.any():
        raise ShardcatError(
            f"{manifest.path} has no row with the sample_id {sample}. "
            "Take the id from a batch, or from the catalog that made the manifest."
        )
    steps = (n for epoch in range(last_epoch + 1) for n in _steps_with(plan, epoch, wanted))
    return [row for number in steps for row in _rows(plan, number, world_size, wanted)]


def _load(path: str) -> Any:
    try:
        with storage.open_file(path) as file:
            return json.load(file)
    except (OSError, ValueError) as error:
        raise ShardcatError(
            f"Cannot read a loader state from {path}: {reason(error)}. "
            "Write one with json.dump(loader.state_dict(), file)."
        ) from error


def _steps_with(plan: Plan, epoch: int, wanted: Array) -> Iterator[int]:
    """The steps of an epoch that hold a position marked in `wanted`."""
    walk, count = plan.walk(epoch, 0), max(1, _ROWS_AT_ONCE // plan.options.global_batch_size)
    while steps := list(islice(walk, count)):
        batches = [step.positions for step in steps]
        hits = np.flatnonzero(wanted[np.concatenate(batches)])
        ends = np.cumsum(list(map(len, batches)))
        for at in np.unique(ends.searchsorted(hits, "right")):
            yield epoch * plan.steps + steps[at].number


def _rows(
    plan: Plan, number: int, ranks: int, wanted: Array | None = None
) -> Iterator[dict[str, Any]]:
    """The rows of a step, rank by rank: all of them, or those marked in `wanted`."""
    manifest, (epoch, within) = plan.manifest, divmod(number, plan.steps)
    for rank in range(ranks):
        step = next(plan.walk(epoch, within, rank, ranks))
        positions = step.positions if wanted is None else step.positions[wanted[step.positions]]
        if not len(positions):
            continue
        at = manifest.locate(positions)
        shards = manifest.shards.select(["dataset", "shard"]).take(at.shards).to_pylist()
        for position, sample, shard, row in zip(positions, at.ids, shards, at.rows, strict=True):
            yield {
                "step": number,
                "epoch": epoch,
                "rank": rank,
                "sample_id": int(sample),
                **shard,
                "row": int(row),
                "position": int(position),
                "is_padding": step.is_padding,
            }
