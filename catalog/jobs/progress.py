"""What long commands say on stderr while they work."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

log = logging.getLogger("shardcat")

_MOST_WARNINGS = 10


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step. The bar is drawn only on a terminal."""
    if not total or not sys.stderr.isatty():
        yield lambda: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)


def warn_all(messages: Sequence[str]) -> None:
    for message in messages[:_MOST_WARNINGS]:
        log.warning("%s", message)
    if len(messages) > _MOST_WARNINGS:
        log.warning("There are %s more warnings like these.", f"{len(messages) - _MOST_WARNINGS:,}")
