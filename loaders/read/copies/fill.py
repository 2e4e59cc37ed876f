"""Fill entries of the cache on threads, in the order of their use, and keep them pinned."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from loaders.errors import ShardcatError
from loaders.progress import waiting
from loaders.read.copies.copy import Copy
from loaders.read.copies.holdings import Holdings
from loaders.read.copies.layout import Layout
from loaders.settings import cores
from loaders.storage import pressure
from loaders.storage.ledger import NoRoomError

Entry = tuple[Layout, int]

_MOST_DECODERS = 16
_FETCHERS = 16
_SCRATCH_SHARE = 0.1  # Of the limit, for the files that the threads unpack whole.
_POLL_SECONDS = 0.1
_IDLE_POLL_SECONDS = 2.0


class StoppedError(Exception):
    """Unwinds a thread whose work is no longer wanted."""


@dataclass
class Work:
    entries: Sequence[Entry]
    order: Iterable[tuple[int, Entry | None]]
    """Each entry with the first step that may read it, by step. None only marks the step."""
    key: str = ""
    """Of the stretch."""
    end: float = math.inf
    """The first step that it does not serve."""
    pinned: object = None
    """Whatever else must stay mapped."""


def threads_for(copies: Sequence[Copy]) -> int:
    is_remote = any(copy.table.remote[copy.files[0]] for copy in copies)
    count = _FETCHERS if is_remote else min(cores(), _MOST_DECODERS)
    for copy in copies:
        if copy.scratch_bytes:
            count = min(count, int(_SCRATCH_SHARE * copy.cache.limit / copy.scratch_bytes))
    return max(count, 1)


class Fill:
    """An entry that fails is left to the reader, which then raises at the step that needs it."""

    def __init__(self, holdings: Holdings, plan: Callable[[Callable[[], None]], Work]) -> None:
        """`plan` runs on a thread too. It is given a function that raises once this is released."""
        self._holdings, self._plan = holdings, plan
        self._work: Work | None = None
        self.key, self.end = "", math.inf
        """Those of the work, once it is planned."""
        self.failures: list[Exception] = []
        self.ready: float = -1
        """All that the steps before this one read is there."""
        self._issued: float = -1
        self._running: list[int] = []
        self._pins: dict[str, pa.Buffer] = {}
        self._done = self._starved = self._wanted = 0
        self._error: BaseException | None = None
        self._is_released = False
        self._jobs = self._planned()
        self._next_job, self._one_retry = threading.Lock(), threading.Lock()
        self._changed, self._retry = threading.Condition(), threading.Event()
        pressure.release_in_forks(self)
        count = threads_for(holdings.active)
        self._threads = [threading.Thread(target=self._run, name="shardcat") for _ in range(count)]
        for thread in self._threads:
            thread.start()

    @property
    def bytes(self) -> int:
        return sum(content.size for content in list(self._pins.values()))

    def wait(self, step: float, patience: float) -> bool:
        """Until a step can be read. False if there was no room for `patience` seconds on end."""
        with waiting("Filling the cache") as show, self._changed:
            moved, done = time.monotonic(), self._done
            while self.ready <= step and self.ready < math.inf and not self._error:
                if self._done > done or not self._starved:
                    moved, done = time.monotonic(), self._done
                if self._starved:
                    is_hopeless = self.bytes + self._wanted > self._holdings.cache.limit
                    if is_hopeless or time.monotonic() >= moved + patience:
                        return False
                    pressure.ask_for_room(self._holdings.cache.folder)
                    self._retry.set()
                show(self._done, len(self._work.entries) if self._work else None)
                self._changed.wait(_POLL_SECONDS)
        if self._error:
            raise self._error
        return True

    def release(self) -> None:
        self._is_released, self._pins, self._work = True, {}, None

    def is_needed(self) -> bool:
        return True

    def close(self) -> None:
        """Stop, and unpin. A thread that waits for a bucket is left to end by itself."""
        self.release()
        self._retry.set()
        if time is None:  # A pass was left open, and the interpreter is clearing its modules.
            return
        deadline = time.monotonic() + _IDLE_POLL_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():  # The collector may run in any thread.
                thread.join(max(0.0, deadline - time.monotonic()))
        self.release()
        self._jobs = iter(())

    def _go_on(self) -> None:
        if self._is_released or not threading.main_thread().is_alive():
            raise StoppedError

    def _planned(self) -> Iterator[tuple[int, Entry | None]]:
        work = self._plan(self._go_on)
        keys = {work.key, *(layout.choose(entry)[0] for layout, entry in work.entries)}
        # What is there already must not make room for the rest.
        found = ((key, self._holdings.cache.pin(key)) for key in keys)
        self._pins = {key: content for key, content in found if content is not None}
        self._work, self.key, self.end = work, work.key, work.end
        yield from work.order

    def _run(self) -> None:
        try:
            while job := self._take_job():
                step, entry = job
                if entry:
                    self._fill(*entry)
                with self._changed:
                    self._running.remove(step)
                    self._done += entry is not None
                    self._announce()
        except StoppedError:
            self.release()
            with self._next_job:
                self._jobs = iter(())
        except BaseException as error:
            self._error = error

    def _take_job(self) -> tuple[int, Entry | None] | None:
        with self._next_job:
            self._go_on()
            try:
                job = None if self._error else next(self._jobs, None)
            except StoppedError:
                raise
            except BaseException as error:  # Before another thread takes the end for success.
                self._error, job = error, None
            with self._changed:
                if job:
                    self._running.append(job[0])
                if not self._error:
                    self._issued = job[0] if job else math.inf
                self._announce()
        return job

    def _announce(self) -> None:
        if (ready := min([self._issued, *self._running])) > self.ready or self._error:
            self.ready = ready
            self._changed.notify_all()

    def _fill(self, layout: Layout, entry: int) -> None:
        if wanted := self._try(layout, entry, 0):
            with self._changed:
                self._starved, self._wanted = self._starved + 1, wanted
                self._changed.notify_all()
            with self._one_retry:  # Each try lists the folder.
                pause = _POLL_SECONDS
                while wanted := self._try(layout, entry, wanted):
                    self._retry.wait(pause)
                    self._wanted, pause = wanted, min(2 * pause, _IDLE_POLL_SECONDS)
                    self._retry.clear()
            with self._changed:
                self._starved -= 1

    def _try(self, layout: Layout, entry: int, at_least: int) -> int:
        """0, or the bytes that it found no room for."""
        self._go_on()
        try:
            content, _, was_there = layout.open(entry, at_least, self._go_on)
        except NoRoomError as error:
            return error.wanted
        except (ShardcatError, OSError, ValueError, pa.ArrowException) as error:
            self.failures.append(error.with_traceback(None))
            return 0
        self._pins[layout.choose(entry)[0]] = content
        count = len(layout.parts_in(entry))
        with self._changed:
            self._holdings.hits += count if was_there else 0
            self._holdings.misses += 0 if was_there else count
        return 0
