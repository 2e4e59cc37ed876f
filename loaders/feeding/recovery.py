"""Read a step's rows through faults: retry what the system fails, and replace what is bad."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loaders import tensors
from loaders.columns import Columns, Ints
from loaders.entry import UnreadableError
from loaders.errors import RowError, ShardcatError, reason
from loaders.order.plan import Plan, Step
from loaders.rows import Rows

_RETRY_SECONDS = (0.1, 0.5, 2.0)
_SUBSTITUTES = 32


@dataclass(slots=True)
class StepReader:
    rows: Rows
    step: Step
    key: int
    """Seeds the random picks among references."""
    plan: Callable[[], Plan] | None
    """Gives the plan that substitutes are drawn from. None if a bad row is to raise."""
    bad: list[tuple[int, str]] = field(default_factory=list)
    """The positions that were replaced, and why."""

    def columns(self) -> Columns:
        try:
            return self._read(self.step.positions)
        except RowError:
            if self.plan is None:
                raise
        positions = self.step.positions.copy()
        for at, position in enumerate(positions.tolist()):
            try:
                self._readable(position)
            except RowError as error:
                positions[at] = self._substitute(position, error, self._readable)
        return self._read(positions)

    def items(self, columns: Columns, transform: Callable[[Any], Any] | None) -> list[Any]:
        """The transformed rows. A transform says that a row is bad by raising ShardcatError."""
        # These rows end up in one batch, so they may be views of its arrays rather than copies.
        views = {n: list(c) for n, c in columns.items() if type(c) is np.ndarray and c.ndim > 1}
        items = tensors.to_rows(columns | views, self.rows.tensor_names)
        if self.plan is None or transform is None:
            return tensors.transformed(items, transform)
        flag = {"is_padding": self.step.is_padding} if "is_padding" in columns else {}

        def transformed(row: dict[str, Any], position: int) -> Any:
            try:
                return tensors.transformed([row], transform)[0]
            except ShardcatError as error:
                raise RowError(f"{self.rows.where(position)}: {error}") from error

        def read_anew(position: int) -> Any:
            (row,) = tensors.to_rows(self._read(np.array([position])), self.rows.tensor_names)
            return transformed(row | flag, position)

        for at, position in enumerate(self.step.positions.tolist()):
            try:
                items[at] = transformed(items[at], position)
            except RowError as error:
                items[at] = self._substitute(position, error, read_anew)
        return items

    def _read(self, positions: Ints) -> Columns:
        for pause in _RETRY_SECONDS:
            with suppress(UnreadableError, OSError):
                return self.rows.read(positions, self.key)
            time.sleep(pause)
        try:
            return self.rows.read(positions, self.key)
        except OSError as error:
            raise UnreadableError(
                f"Cannot read {error.filename or 'a shard'}: {reason(error)}. Check its disk."
            ) from error

    def _readable(self, position: int) -> int:
        self._read(np.array([position]))
        return position

    def _substitute(self, position: int, error: RowError, use: Callable[[int], Any]) -> Any:
        """What `use` gives for the first of a bad row's substitutes that it accepts."""
        assert self.plan is not None
        for attempt in range(_SUBSTITUTES):
            with suppress(RowError):
                result = use(self.plan().substitute(self.step.epoch, position, attempt))
                self.bad.append((position, str(error)))
                return result
        raise RowError(f"{error} No readable substitute was found in its group either.") from error
