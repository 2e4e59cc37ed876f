"""Wait a little for a lock, and keep two processes from doing the same work on a catalog."""

import math
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from catalog.jobs.progress import log
from loaders import storage
from loaders.errors import ShardcatError
from loaders.storage.atomic import locked
from loaders.units import size_setting

_WAIT_SECONDS = 5
_PATIENT = ContextVar("patient", default=False)


class LockedError(ShardcatError):
    """Another process has the catalog, or is doing the same work. It may soon be done."""


@contextmanager
def waiting(is_patient: bool = True) -> Iterator[None]:
    """Within this block, a lock is waited for as long as it is held."""
    token = _PATIENT.set(is_patient or _PATIENT.get())
    try:
        yield
    finally:
        _PATIENT.reset(token)


def is_patient() -> bool:
    return _PATIENT.get()


@contextmanager
def claim(path: Path, work: str) -> Iterator[Callable[[str], None]]:
    """Be the only process that does `work` on this catalog, which stays open to all others.

    Yields a function that leaves a note for those who wait.
    """
    with ExitStack() as stack:
        for last_try in tries(f"{work} in {path}"):
            try:
                announce = stack.enter_context(claim_now(path, work))
                break
            except LockedError:
                if last_try:
                    raise
        yield announce


@contextmanager
def claim_now(path: Path, work: str) -> Iterator[Callable[[str], None]]:
    """`claim`, without waiting."""
    file, descriptor = _file_of(path, work), None

    def announce(note: str) -> None:
        if descriptor is not None:
            with suppress(OSError):
                os.ftruncate(descriptor, 0)
                text = f"PID {os.getpid()} on {socket.gethostname()}\n{note}\n"
                os.pwrite(descriptor, text.encode(), 0)

    with ExitStack() as stack:
        try:
            descriptor = stack.enter_context(locked(file, wait=False))
        except BlockingIOError:
            raise LockedError(
                f"{path} is locked for {work} by {_read(file)[0] or 'another process'}. "
                "Let that finish, then try again."
            ) from None
        except OSError:
            pass  # If nothing can be written here, the commit will say so.
        announce("")
        yield announce


def note_of(path: Path, work: str) -> str:
    """What the process that has the claim has announced, if anything."""
    return _read(_file_of(path, work))[1]


def _file_of(path: Path, work: str) -> Path:
    return path.with_name(f".{path.name}.{storage.digest(work.lower())[:16]}.lock")


def _read(file: Path) -> tuple[str, str]:
    """The holder, and its note if that is written whole."""
    try:
        holder, _, note = file.read_text(errors="replace").partition("\n")
    except OSError:
        return "", ""
    return holder, note[:-1] if note.endswith("\n") else ""


def tries(wanted: str) -> Iterator[bool]:
    """Paces the attempts at a lock, and says of each whether it should be the last."""
    patience = size_setting("SHARDCAT_LOCK_WAIT")
    deadline = time.monotonic() + (_WAIT_SECONDS if patience is None else patience)
    while True:
        if (is_late := time.monotonic() >= deadline) and is_patient():
            log.warning("Waiting for another process to finish with %s.", wanted)
            deadline, is_late = math.inf, False
        yield is_late
        time.sleep(0.05)
