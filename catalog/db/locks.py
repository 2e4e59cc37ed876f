"""Wait a little for a lock, and keep two processes from doing the same work on a catalog."""

import glob
import math
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from loaders import storage
from loaders.errors import ShardcatError
from loaders.progress import log
from loaders.storage.atomic import locked
from loaders.units import size_setting

_WAIT_SECONDS = 5


class LockedError(ShardcatError):
    """Another process has the catalog, or is doing the same work. It may soon be done."""


@dataclass(frozen=True)
class CatalogFile:
    """Where a catalog is, and how long to wait for it. As text, it is its path."""

    path: Path
    wait: bool = False
    """Wait for a lock for as long as it is held, and not just for a few seconds."""
    sealed: bool = False
    """For a process that runs untrusted SQL, and is ended at a time limit. Its SQL reaches no file
    but the catalog and its own spill folder, and other processes wait for its lock to end."""

    def __str__(self) -> str:
        return str(self.path)

    def waiting(self, wait: bool = True) -> "CatalogFile":
        """The same catalog, which with `wait` is waited for however long."""
        return replace(self, wait=self.wait or wait)


@contextmanager
def claim(db: CatalogFile, work: str) -> Iterator[Callable[[str], None]]:
    """Be the only process that does `work` on this catalog, which stays open to all others.

    Yields a function that leaves a note for those who wait.
    """
    with ExitStack() as stack:
        for last_try in tries(db, f"{work} in {db}"):
            try:
                announce = stack.enter_context(claim_now(db, work))
                break
            except LockedError:
                if last_try:
                    raise
        yield announce


@contextmanager
def claim_now(db: CatalogFile, work: str) -> Iterator[Callable[[str], None]]:
    """`claim`, without waiting."""
    file, descriptor = _file_of(db, work), None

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
                f"{db} is locked for {work} by {_read(file)[0] or 'another process'}. "
                "Let that finish, then try again."
            ) from None
        except OSError:
            pass  # If nothing can be written here, the commit will say so.
        announce("")
        yield announce


def any_claimant(db: CatalogFile) -> str | None:
    """A process that has a claim on this catalog now, if one has."""
    for file in db.path.parent.glob(f".{glob.escape(db.path.name)}.{'[0-9a-f]' * 16}.lock"):
        try:
            with locked(file, wait=False):
                pass
        except BlockingIOError:
            return _read(file)[0] or "another process"
    return None


def note_of(db: CatalogFile, work: str) -> str:
    """What the process that has the claim has announced, if anything."""
    return _read(_file_of(db, work))[1]


def _file_of(db: CatalogFile, work: str) -> Path:
    return db.path.with_name(f".{db.path.name}.{storage.digest(work.lower())[:16]}.lock")


def _read(file: Path) -> tuple[str, str]:
    """The holder, and its note if that is written whole."""
    try:
        holder, _, note = file.read_text(errors="replace").partition("\n")
    except OSError:
        return "", ""
    return holder, note[:-1] if note.endswith("\n") else ""


def tries(db: CatalogFile, wanted: str) -> Iterator[bool]:
    """Paces the attempts at a lock, and says of each whether it should be the last."""
    patience = size_setting("SHARDCAT_LOCK_WAIT")
    deadline = time.monotonic() + (_WAIT_SECONDS if patience is None else patience)
    while True:
        if (is_late := time.monotonic() >= deadline) and db.wait:
            log.warning("Waiting for another process to finish with %s.", wanted)
            deadline, is_late = math.inf, False
        yield is_late
        time.sleep(0.05)
