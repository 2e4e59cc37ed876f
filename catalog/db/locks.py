"""Wait a little for a lock, and keep two processes from doing the same work on a catalog."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from loaders import storage
from loaders.errors import ShardcatError
from loaders.storage.atomic import locked
from loaders.units import size_setting

_WAIT_SECONDS = 5


class LockedError(ShardcatError):
    """Another process has the catalog, or is doing the same work. It may soon be done."""


@contextmanager
def claim(path: Path, work: str) -> Iterator[None]:
    """Be the only process that does `work` on this catalog, which stays open to all others."""
    file = path.with_name(f".{path.name}.{storage.digest(work.lower())[:16]}.lock")
    with ExitStack() as stack:
        for last_try in tries():
            try:
                if (descriptor := stack.enter_context(locked(file, wait=False))) is not None:
                    os.ftruncate(descriptor, 0)
                    os.write(descriptor, f"PID {os.getpid()} on {socket.gethostname()}".encode())
                break
            except BlockingIOError:
                if last_try:
                    raise LockedError(
                        f"{path} is locked for {work} by {_claimant(file)}. "
                        "Let that finish, then try again."
                    ) from None
            except OSError:
                break  # If nothing can be written here, the commit will say so.
        yield


def _claimant(file: Path) -> str:
    with suppress(OSError):
        if holder := file.read_text(errors="replace"):
            return holder
    return "another process"


def tries() -> Iterator[bool]:
    """Paces the attempts at a lock, and says of each whether it should be the last."""
    patience = size_setting("SHARDCAT_LOCK_WAIT")
    deadline = time.monotonic() + (_WAIT_SECONDS if patience is None else patience)
    while True:
        yield time.monotonic() >= deadline
        time.sleep(0.05)
