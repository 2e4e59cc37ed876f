"""The two ways to run work on threads: a map that is awaited, and work in the background."""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import chain, islice, repeat, takewhile
from typing import TypeAlias, TypeVar
from weakref import WeakSet

T = TypeVar("T")
R = TypeVar("R")

GoOn: TypeAlias = Callable[[], None]
"""Call it often. It raises CancelledError once the work is no longer wanted."""

REQUESTS_AT_ONCE = 32
"""Threads for many small requests to a store, each of which mostly waits."""
_STOP_SECONDS = 1.0


def ordered_map(
    function: Callable[[T], R], items: Iterable[T], threads: int, ahead: int | None = None
) -> Generator[R]:
    """`map` on this many threads, or with none, in the caller.

    Items are drawn in the caller, at most `ahead` beyond the result that is awaited: by default
    two for each thread. Closing the generator drops those that have not started.
    """
    if not threads:
        yield from map(function, items)
        return
    ahead = 2 * threads if ahead is None else ahead
    started: deque[Future[R]] = deque()
    with ThreadPoolExecutor(threads, "shardcat") as pool:
        try:
            for item in items:
                started.append(pool.submit(function, item))
                if len(started) > ahead:
                    yield started.popleft().result()
            while started:
                yield started.popleft().result()
        finally:
            # `cancel_futures` fails where a generator is dropped as the interpreter exits.
            for future in started:
                future.cancel()


def drawn_ahead(items: Iterable[T]) -> Iterator[T]:
    """The same items, of which a thread of their own makes the next few."""
    source = iter(items)
    with closing(ordered_map(lambda _: list(islice(source, 1)), repeat(None), 1)) as drawn:
        yield from chain.from_iterable(takewhile(bool, drawn))


class Background:
    """Threads that each call `work(go_on)`, and that do not keep the process from ending."""

    def __init__(self, work: Callable[[GoOn], object], threads: int = 1, name: str = "shardcat"):
        self._is_wanted = True
        self._threads: list[threading.Thread] = []
        _backgrounds.add(self)
        for _ in range(threads):
            thread = threading.Thread(target=self._run, args=[work], name=name, daemon=True)
            thread.start()
            self._threads.append(thread)

    def _run(self, work: Callable[[GoOn], object]) -> None:
        with suppress(CancelledError):
            work(self._go_on)

    def _go_on(self) -> None:
        if not self._is_wanted:
            raise CancelledError

    def cancel(self) -> None:
        self._is_wanted = False

    def stop(self) -> None:
        """Cancel, and wait a moment. A thread that waits for a store or a lock ends by itself."""
        self.cancel()
        threads, self._threads = self._threads, []
        deadline = time.monotonic() + _STOP_SECONDS if threads else 0
        for thread in threads:
            if thread is not threading.current_thread():  # The collector may run in any thread.
                thread.join(max(0.0, deadline - time.monotonic()))


_backgrounds: WeakSet[Background] = WeakSet()


@atexit.register
def _stop_all() -> None:
    """A thread that the interpreter ends inside Arrow can abort the process."""
    for background in (running := list(_backgrounds)):
        background.cancel()
    for background in running:
        background.stop()
