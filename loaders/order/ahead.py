"""Put in the machine's cache, on a thread, what the next epoch will look for there.

Nothing waits for the thread itself, only for the cache's lock on a file. So a forked child, which
has no such thread, goes on as any other process would.
"""

import atexit
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress

_EXIT_SECONDS = 2


class Ahead(threading.Thread):
    def __init__(self, work: Callable[[Callable[[], None]], object]) -> None:
        """`work` is given a function to call often, which raises once it should give up."""
        super().__init__(name="shardcat-ahead", daemon=True)
        self._work, self._is_wanted = work, True

    def run(self) -> None:
        with suppress(Exception):  # Whoever needs the result will try again, and meet the error.
            self._work(self._check)

    def cancel(self) -> None:
        self._is_wanted = False

    def _check(self) -> None:
        if not self._is_wanted:
            raise CancelledError


@atexit.register
def _stop_all() -> None:
    """A thread that the interpreter ends inside Arrow can abort the process."""
    threads = [thread for thread in threading.enumerate() if isinstance(thread, Ahead)]
    for thread in threads:
        thread.cancel()
    for thread in threads:
        with suppress(RuntimeError):  # It has not quite started.
            thread.join(_EXIT_SECONDS)  # It may be waiting for another process's lock.
