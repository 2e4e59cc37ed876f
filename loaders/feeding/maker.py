"""Make the batch for a planned step. The same code runs in the caller, a thread or a worker."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from loaders import tensors
from loaders.columns import Columns, Ints, as_list
from loaders.dataset import ManifestDataset
from loaders.errors import RowError, ShardcatError, reason
from loaders.feeding.sequences import as_sequences, pack
from loaders.fileset import UnreadableError
from loaders.order.permutation import key_from
from loaders.order.plan import Options, Plan, Step
from loaders.order.rules import Pack
from loaders.rows import Rows
from loaders.trimming import TrimPadding

_RETRY_SECONDS = (0.1, 0.5, 2.0)
_SUBSTITUTES = 32


@dataclass(slots=True)
class Made:
    """A step's batch, or the error to raise when its turn comes."""

    batch: Any = None
    error: Exception | None = None
    bad: list[tuple[int, str]] = field(default_factory=list)
    """The positions that were replaced, and why."""


@dataclass(slots=True)
class Results:
    made: list[Made]
    seconds: float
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
            self._dataset = dataset._narrowed([self._pack.column])
        is_columnar = collate_fn is None or type(collate_fn) is TrimPadding
        self.runs_python = self._transform is not None or not is_columnar
        """Whether users' code runs on each batch, which threads could neither speed up nor seed."""
        rows = self._dataset._rows
        self.decodes_images = rows.decodes_images
        self._together = rows.has_one_form and not self.decodes_images and not self._pack

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_plan": None}

    def make(self, steps: list[Step]) -> Results:
        """The steps' batches, up to the first that fails."""
        started, rows = time.perf_counter(), self._dataset._rows
        made: list[Made] = []
        for step, columns in zip(steps, self._read_together(rows, steps), strict=True):
            made.append(result := Made())
            try:
                result.batch = self._batch(rows, step, columns, result.bad)
            except Exception as error:
                result.error = error
                break
        return Results(made, time.perf_counter() - started, *_take_counts(rows))

    def _read_together(self, rows: Rows, steps: list[Step]) -> list[Columns | None]:
        """Small batches share one read, whose fixed cost would otherwise dominate."""
        separately: list[Columns | None] = [None] * len(steps)
        if len(steps) == 1 or not self._together or steps[0].epoch != steps[-1].epoch:
            return separately
        try:
            columns = rows.read(np.concatenate([s.positions for s in steps]), self._key(steps[0]))
        except (ShardcatError, OSError):
            return separately
        # A null or an odd shard in one batch must not change the form of its neighbours.
        self._together = _is_uniform(columns)
        if not self._together:
            return separately
        parts: list[Columns | None] = []
        start = 0
        for step in steps:
            end = start + len(step.positions)
            parts.append({name: tensors.own_slice(c, start, end) for name, c in columns.items()})
            start = end
        return parts

    def _batch(
        self, rows: Rows, step: Step, columns: Columns | None, bad: list[tuple[int, str]]
    ) -> Any:
        if self._pack:
            return self._packed(rows, step, self._pack, bad)
        columns = columns or self._read_or_replace(rows, step, bad)
        if self._may_pad:
            columns["is_padding"] = np.full(len(step.positions), step.is_padding)
        if not self.runs_python:
            if isinstance(self._collate_fn, TrimPadding):
                columns = self._collate_fn.trim(columns)
            return tensors.to_batch(columns, rows.tensor_names)
        with self._seeded(step):
            items = self._items(rows, columns)
            batch = self._collate_fn(items) if self._collate_fn else tensors.collate(items, columns)
        if self._may_pad and isinstance(batch, dict) and not self._collate_fn:
            batch.setdefault("is_padding", torch.full((len(items),), step.is_padding))
        return batch

    def _items(self, rows: Rows, columns: Columns) -> list[Any]:
        return tensors.transformed(tensors.to_rows(columns, rows.tensor_names), self._transform)

    def _packed(self, rows: Rows, step: Step, rule: Pack, bad: list[tuple[int, str]]) -> Any:
        assert step.documents is not None
        columns = self._read_or_replace(rows, step, bad)
        ids = rows.manifest.numbers(step.positions, "sample_id")
        with self._seeded(step) if self.runs_python else nullcontext():
            if self._transform is not None:
                lists = [tensors.to_array(item[rule.column]) for item in self._items(rows, columns)]
            else:
                lists = as_list(columns[rule.column])
            replaced = np.isin(step.positions, [position for position, _ in bad])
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

    def _key(self, step: Step) -> int:
        return key_from(self._options.seed, step.epoch, "references")

    def _read(self, rows: Rows, step: Step, positions: Ints) -> Columns:
        key = self._key(step) if rows.follows_references else 0
        for pause in (*_RETRY_SECONDS, None):
            try:
                return rows.read(positions, key)
            except (UnreadableError, OSError) as error:
                if pause is not None:
                    time.sleep(pause)
                elif isinstance(error, OSError):
                    raise UnreadableError(
                        f"Cannot read {error.filename or 'a shard'}: {reason(error)}. "
                        "Check its disk."
                    ) from error
                else:
                    raise
        raise AssertionError

    def _read_or_replace(self, rows: Rows, step: Step, bad: list[tuple[int, str]]) -> Columns:
        try:
            return self._read(rows, step, step.positions)
        except RowError:
            if not self._replace:
                raise
        positions = [self._readable(rows, step, at, bad) for at in step.positions.tolist()]
        return self._read(rows, step, np.array(positions))

    def _readable(self, rows: Rows, step: Step, position: int, bad: list[tuple[int, str]]) -> int:
        """The position itself, or else its first substitute that can be read."""
        self._plan = self._plan or Plan(rows.manifest, self._options)
        candidate, first_error = position, None
        for attempt in range(_SUBSTITUTES):
            try:
                self._read(rows, step, np.array([candidate]))
            except RowError as error:
                first_error = first_error or error
                candidate = self._plan.substitute(step.epoch, position, attempt)
                continue
            if first_error:
                bad.append((position, str(first_error)))
            return candidate
        raise RowError(f"{first_error} No readable substitute was found in its group either.")

    @contextmanager
    def _seeded(self, step: Step) -> Iterator[None]:
        """Seed the global generators for one batch, and leave the training loop's as they were."""
        seed = key_from(self._options.seed, step.epoch, step.number, self._rank, "transform")
        generator = torch.default_generator
        before = random.getstate(), np.random.get_state(), generator.get_state()
        random.seed(seed)
        np.random.seed([seed >> 32, seed & 0xFFFFFFFF, 1])
        generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(before[0])
            np.random.set_state(before[1])
            generator.set_state(before[2])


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
