"""What long commands say on stderr while they work."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from loaders.progress import bar

log = logging.getLogger("shardcat")

_MOST_WARNINGS = 10


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step. The bar is drawn only on a terminal."""
    if not total or not sys.stderr.isatty():
        yield lambda: None
        return
    with bar(label) as show:
        done = count(1)
        show(0, total)
        yield lambda: show(next(done), total)


def warn_all(messages: Sequence[str]) -> None:
    for message in messages[:_MOST_WARNINGS]:
        log.warning("%s", message)
    if len(messages) > _MOST_WARNINGS:
        log.warning("There are %s more warnings like these.", f"{len(messages) - _MOST_WARNINGS:,}")
