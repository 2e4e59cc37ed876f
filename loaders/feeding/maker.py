"""Make the batch for a planned step. The same code runs in the caller, a thread or a worker."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from loaders import tensors
from loaders.columns import Columns, as_list
from loaders.dataset import ManifestDataset
from loaders.errors import ShardcatError
from loaders.feeding.recovery import StepReader
from loaders.feeding.seeding import seeded
from loaders.feeding.sequences import as_sequences, pack
from loaders.order.permutation import key_from
from loaders.order.plan import Options, Plan, Step
from loaders.order.rules import Blocks, Pack
from loaders.rows import Rows
from loaders.trimming import TrimPadding


@dataclass(slots=True)
class Made:
    """A step's batch, or the error to raise when its turn comes."""

    batch: Any
    error: Exception | None
    bad: list[tuple[int, str]]
    """The positions that were replaced, and why."""


@dataclass(slots=True)
class Results:
    made: Iterable[Made]
    seconds: float
    shared_bytes: int
    cache_hits: int
    cache_misses: int


class Maker:
    def __init__(
        self,
        dataset: ManifestDataset,
        plan: Plan,
        rank: int,
        may_pad: bool,
        collate_fn: Callable[[list[Any]], Any] | None,
        replace: bool,
    ) -> None:
        self._dataset, self._rank, self._may_pad = dataset, rank, may_pad
        self._collate_fn, self._replace = collate_fn, replace
        self._options: Options = plan.options
        self._plan: Plan | None = plan
        self._transform = dataset.transform
        rule = plan.options.batching
        self._pack = rule if isinstance(rule, Pack) else None
        if self._pack and self._transform is None:
            self._dataset = dataset._varied(_columns=[self._pack.column], _picks={})
        is_columnar = collate_fn is None or type(collate_fn) is TrimPadding
        self.runs_python = self._transform is not None or not is_columnar
        """Whether users' code runs on each batch, which threads could neither speed up nor seed."""
        rows = self._dataset._rows
        self.decodes_images = rows.decodes_images
        self.is_remote = bool(rows.context.files.remote.any())
        shuffle = plan.options.shuffle
        self._locality = (1, 1) if shuffle is True else (len(dataset), 1)
        if isinstance(shuffle, Blocks):
            self._locality = shuffle.rows, shuffle.rows * shuffle.window
        self._together = rows.has_one_form and not (self.decodes_images or self._pack)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_plan": None}

    def make(self, steps: list[Step]) -> Results:
        """The steps' batches, up to the first that fails."""
        started, rows = time.perf_counter(), self._dataset._rows
        rows.context.locality = self._locality
        parts: list[Columns | None] = []
        for _, alike in groupby(steps, attrgetter("epoch", "group")):
            parts += self._read_together(rows, list(alike))
        made: Iterable[Made] = self._finished(rows, steps, parts)
        # What is left of a shared read is a copy for each batch. Made as it is asked for, a batch
        # takes the memory that the last one freed, which is still in the processor's cache.
        if self.runs_python or None in parts:
            made = list(made)
        size = sum(c.nbytes for c in (parts[0] or {}).values() if isinstance(c, np.ndarray))
        return Results(made, time.perf_counter() - started, size * len(steps), *_take_counts(rows))

    def _finished(
        self, rows: Rows, steps: list[Step], parts: list[Columns | None]
    ) -> Iterator[Made]:
        plan = self._own_plan if self._replace else None
        for step, shared in zip(steps, parts, strict=True):
            reader = StepReader(rows, step, self._key(rows, step), plan)
            try:
                batch = (
                    self._packed(reader, self._pack) if self._pack else self._batch(reader, shared)
                )
            except Exception as error:
                yield Made(None, error, reader.bad)
                return
            yield Made(batch, None, reader.bad)
            del batch

    def _read_together(self, rows: Rows, steps: list[Step]) -> list[Columns | None]:
        """Views of one read for all these steps: its fixed cost would dominate small batches."""
        separately: list[Columns | None] = [None] * len(steps)
        if len(steps) == 1 or not self._together:
            return separately
        try:
            columns = rows.read(
                np.concatenate([s.positions for s in steps]), self._key(rows, steps[0])
            )
        except (ShardcatError, OSError):
            return separately
        # A null or an odd shard in one batch must not change the form of its neighbours.
        self._together = _is_uniform(columns)
        if not self._together:
            return separately
        bounds = pairwise(accumulate((len(step.positions) for step in steps), initial=0))
        return [{name: c[start:end] for name, c in columns.items()} for start, end in bounds]

    def _batch(self, reader: StepReader, shared: Columns | None) -> Any:
        rows, step, columns = reader.rows, reader.step, shared or reader.columns()
        if self._may_pad:
            columns["is_padding"] = np.full(len(step.positions), step.is_padding)
        if not self.runs_python:
            if isinstance(self._collate_fn, TrimPadding):
                columns = self._collate_fn.trim(columns)
            return tensors.to_batch(columns, rows.tensor_names, own=shared is not None)
        with self._seeded(step):
            items = reader.items(columns, self._transform)
            batch = self._collate_fn(items) if self._collate_fn else tensors.collate(items, columns)
        if self._may_pad and isinstance(batch, dict) and not self._collate_fn:
            batch.setdefault("is_padding", torch.full((len(items),), step.is_padding))
        return batch

    def _packed(self, reader: StepReader, rule: Pack) -> Any:
        rows, step, columns = reader.rows, reader.step, reader.columns()
        assert step.documents is not None
        ids = rows.manifest.numbers(step.positions, "sample_id")
        with self._seeded(step) if self.runs_python else nullcontext():
            if self._transform is not None:
                lists = [
                    tensors.to_array(item[rule.column])
                    for item in reader.items(columns, self._transform)
                ]
            else:
                lists = as_list(columns[rule.column])
            replaced = np.isin(step.positions, [position for position, _ in reader.bad])
            packed = pack(
                lists,
                step.documents,
                rule,
                ids,
                replaced,
                lambda at: rows.where(int(step.positions[at])),
            )
            if self._may_pad:
                packed["is_padding"] = np.full(step.documents.sequences, step.is_padding)
            batch = tensors.to_batch(packed, ())
            return self._collate_fn(as_sequences(batch)) if self._collate_fn else batch

    def _key(self, rows: Rows, step: Step) -> int:
        return (
            key_from(self._options.seed, step.epoch, "references") if rows.follows_references else 0
        )

    def _own_plan(self) -> Plan:
        """A worker makes its own when it first needs a substitute."""
        self._plan = self._plan or Plan(self._dataset._rows.manifest, self._options)
        return self._plan

    def _seeded(self, step: Step) -> AbstractContextManager[None]:
        return seeded(
            key_from(self._options.seed, step.epoch, step.number, self._rank, "transform")
        )


def _is_uniform(columns: Columns) -> bool:
    """Whether any slice of these columns is what reading only its rows would give."""
    lists = (column for column in columns.values() if isinstance(column, list))
    return all({type(None), int, float, bool}.isdisjoint(map(type, column)) for column in lists)


def _take_counts(rows: Rows) -> tuple[int, int]:
    """The cache's hits and misses since they were last taken."""
    context = rows.context
    hits, misses = context.cache_hits, context.cache_misses
    context.cache_hits -= hits
    context.cache_misses -= misses
    return hits, misses
