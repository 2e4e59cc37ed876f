"""Show how far long work has come: as a bar on a terminal, and elsewhere as a line now and then."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

log = logging.getLogger("shardcat")

Show = Callable[[int, int | None], None]
"""Takes how much is done, and of how much if that is known yet."""

_BAR_SECONDS = 1.0
_LINE_SECONDS = 30.0


@contextmanager
def bar(label: str) -> Iterator[Show]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    with progress.Progress(
        *columns, console=console, transient=True, redirect_stdout=False
    ) as bars:
        task = bars.add_task(label, total=None)
        yield lambda done, total: bars.update(task, completed=done, total=total)


@contextmanager
def waiting(label: str) -> Iterator[Show]:
    """For a wait that is mostly too short to mention."""
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    due = time.monotonic() + (_BAR_SECONDS if is_terminal else _LINE_SECONDS)
    draw: Show | None = None

    def show(done: int, total: int | None) -> None:
        nonlocal due, draw
        if time.monotonic() < due:
            return
        if is_terminal:
            draw = draw or stack.enter_context(bar(label))
            draw(done, total)
        else:
            log.warning("%s: %s.", label, f"{done:,} of {total:,} files" if total else "planning")
            due += _LINE_SECONDS

    with ExitStack() as stack:
        yield show
