"""Make the batch for a planned step. The same code runs in the caller, a thread or a worker."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from loaders import tensors
from loaders.columns import Columns, Ints, as_list
from loaders.dataset import ManifestDataset
from loaders.errors import RowError, ShardcatError, reason
from loaders.feeding.seeding import seeded
from loaders.feeding.sequences import as_sequences, pack
from loaders.fileset import UnreadableError
from loaders.order.permutation import key_from
from loaders.order.plan import Options, Plan, Step
from loaders.order.rules import Blocks, Pack
from loaders.rows import Rows
from loaders.trimming import TrimPadding

_RETRY_SECONDS = (0.1, 0.5, 2.0)
_SUBSTITUTES = 32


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
            self._dataset = dataset._narrowed([self._pack.column])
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
        for step, columns in zip(steps, parts, strict=True):
            bad: list[tuple[int, str]] = []
            try:
                batch = self._batch(rows, step, columns, bad)
            except Exception as error:
                yield Made(None, error, bad)
                return
            yield Made(batch, None, bad)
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

    def _batch(
        self, rows: Rows, step: Step, shared: Columns | None, bad: list[tuple[int, str]]
    ) -> Any:
        if self._pack:
            return self._packed(rows, step, self._pack, bad)
        columns = shared or self._read_or_replace(rows, step, bad)
        if self._may_pad:
            columns["is_padding"] = np.full(len(step.positions), step.is_padding)
        if not self.runs_python:
            if isinstance(self._collate_fn, TrimPadding):
                columns = self._collate_fn.trim(columns)
            return tensors.to_batch(columns, rows.tensor_names, own=shared is not None)
        with self._seeded(step):
            items = self._items(rows, step, columns, bad)
            batch = self._collate_fn(items) if self._collate_fn else tensors.collate(items, columns)
        if self._may_pad and isinstance(batch, dict) and not self._collate_fn:
            batch.setdefault("is_padding", torch.full((len(items),), step.is_padding))
        return batch

    def _items(
        self, rows: Rows, step: Step, columns: Columns, bad: list[tuple[int, str]]
    ) -> list[Any]:
        items = tensors.to_rows(columns, rows.tensor_names)
        if not self._replace or self._transform is None:
            return tensors.transformed(items, self._transform)

        def transformed(row: dict[str, Any], position: int) -> Any:
            try:
                return tensors.transformed([row], self._transform)[0]
            except ShardcatError as error:  # That is how a transform says that a row is bad.
                raise RowError(f"{rows.where(position)}: {error}") from error

        def read_again(position: int) -> Any:
            (row,) = tensors.to_rows(
                self._read(rows, step, np.array([position])), rows.tensor_names
            )
            return transformed(
                row | ({"is_padding": step.is_padding} if self._may_pad else {}), position
            )

        for at, position in enumerate(step.positions.tolist()):
            try:
                items[at] = transformed(items[at], position)
            except RowError as error:
                items[at] = self._substitute(rows, step, position, error, read_again, bad)
        return items

    def _packed(self, rows: Rows, step: Step, rule: Pack, bad: list[tuple[int, str]]) -> Any:
        assert step.documents is not None
        columns = self._read_or_replace(rows, step, bad)
        ids = rows.manifest.numbers(step.positions, "sample_id")
        with self._seeded(step) if self.runs_python else nullcontext():
            if self._transform is not None:
                lists = [
                    tensors.to_array(item[rule.column])
                    for item in self._items(rows, step, columns, bad)
                ]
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

    def _key(self, rows: Rows, step: Step) -> int:
        return (
            key_from(self._options.seed, step.epoch, "references") if rows.follows_references else 0
        )

    def _read(self, rows: Rows, step: Step, positions: Ints) -> Columns:
        key = self._key(rows, step)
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

        def readable(position: int) -> int:
            self._read(rows, step, np.array([position]))
            return position

        positions = step.positions.copy()
        for at, position in enumerate(positions.tolist()):
            try:
                readable(position)
            except RowError as error:
                positions[at] = self._substitute(rows, step, position, error, readable, bad)
        return self._read(rows, step, positions)

    def _substitute(
        self,
        rows: Rows,
        step: Step,
        position: int,
        error: RowError,
        use: Callable[[int], Any],
        bad: list[tuple[int, str]],
    ) -> Any:
        """What `use` gives for the first of a bad row's substitutes that it accepts."""
        self._plan = self._plan or Plan(rows.manifest, self._options)
        for attempt in range(_SUBSTITUTES):
            with suppress(RowError):
                result = use(self._plan.substitute(step.epoch, position, attempt))
                bad.append((position, str(error)))
                return result
        raise RowError(f"{error} No readable substitute was found in its group either.") from error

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
