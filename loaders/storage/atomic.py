"""Write a file so that readers see all of it or none, and from one writer."""

import fcntl
import os
import re
import secrets
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from loaders.errors import MachineError, reason
from loaders.storage import stores
from loaders.storage.paths import is_url

# A target's lock file, a writer's own file, or the log that DuckDB keeps beside that.
_SCRATCH = re.compile(r"(\..+\.partial)(\.[0-9a-f]{8}(\.wal)?)?")
_ABANDONED_SECONDS = 24 * 3600
_EARLY_BYTES, _LOOK_SECONDS = 4 << 20, 0.005


@contextmanager
def publish(
    target: Path | str,
    *,
    durable: bool = True,
    remedy: str = "Free some space or choose another place.",
) -> Iterator[Path]:
    """Yield a scratch path that replaces `target` when the block ends well.

    `durable` also survives a power cut, at a cost.
    """
    try:
        if is_url(str(target)):
            with tempfile.TemporaryDirectory(prefix="shardcat-") as folder:
                yield (scratch := Path(folder, "upload"))
                stores.call(str(target), lambda store, key: store.put(key, scratch))
            return
        with scratch_for(Path(target)) as scratch, scratch.open("xb") as file:
            yield scratch
            if durable:
                os.fsync(file.fileno())
            scratch.replace(target)
    except OSError as error:
        raise MachineError(f"Cannot write {target}: {reason(error)}. {remedy}") from error


@contextmanager
def syncing_early(scratch: Path) -> Iterator[None]:
    """Inside `publish`: have the disk take a large file while it is still being written.

    The sync that ends `publish` then has little left to wait for.
    """
    is_done = threading.Event()

    def sync(descriptor: int) -> None:
        synced = 0
        while not is_done.wait(_LOOK_SECONDS):
            if (size := os.fstat(descriptor).st_size) >= synced + _EARLY_BYTES:
                os.fsync(descriptor)
                synced = size

    with scratch.open("ab") as file, ThreadPoolExecutor(1, "shardcat") as pool:
        syncing = pool.submit(sync, file.fileno())
        try:
            yield
        finally:
            is_done.set()
        syncing.result()  # The system may report a failed write only once.


def unpublish(target: str) -> None:
    """Delete a file or an object, if it is there."""
    try:
        if is_url(target):
            stores.call(target, lambda store, key: store.delete(key))
        else:
            Path(target).unlink()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise MachineError(f"Cannot delete {target}: {reason(error)}. Delete it.") from error


@contextmanager
def scratch_for(target: Path) -> Iterator[Path]:
    """An unused path beside `target`. Whatever is still there after the block is removed.

    Each writer has its own, since a cluster's locks may fail or hold on one machine only. Where
    they work, one writes a target at a time, and each removes what a killed one left.
    """
    guard = target.with_name(f".{target.name}.partial")
    scratch = Path(f"{guard}.{secrets.token_hex(4)}")
    target.parent.mkdir(parents=True, exist_ok=True)
    with locked(guard) as descriptor:
        if descriptor is not None:
            # Only a killed writer leaves the file marked. Listing the folder is too slow otherwise.
            for file in target.parent.iterdir() if os.fstat(descriptor).st_size else ():
                if _guard_of(file) == guard != file:
                    file.unlink(missing_ok=True)
            os.ftruncate(descriptor, 1)
        try:
            yield scratch
        finally:
            scratch.unlink(missing_ok=True)


def is_scratch(file: Path) -> bool:
    return _guard_of(file) is not None


def remove(file: Path) -> bool:
    """Delete a file, unless it is the scratch file of a live writer. Says whether it is gone."""
    with suppress(OSError):
        if (guard := _guard_of(file)) is None:
            file.unlink()
        else:
            with locked(guard, wait=False) as descriptor:
                if (
                    descriptor is not None
                    or file.stat().st_mtime < time.time() - _ABANDONED_SECONDS
                ):
                    file.unlink()
    return not file.exists()


def _guard_of(file: Path) -> Path | None:
    found = _SCRATCH.fullmatch(file.name)
    return file.with_name(found[1]) if found else None


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[int | None]:
    """Hold an exclusive lock on the file `path`, which is deleted afterwards.

    Yields its descriptor, or None if the file system has no locks and so nobody is kept out.
    Without `wait`, a lock that another holds raises BlockingIOError.
    """
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            is_held = flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if _is_at(descriptor, path):
                try:
                    yield descriptor if is_held else None
                finally:
                    with suppress(OSError):
                        path.unlink()
                return
        finally:
            flock(descriptor, fcntl.LOCK_UN)  # A process forked meanwhile would keep it.
            os.close(descriptor)


def flock(descriptor: int, operation: int) -> bool:
    """False if the file system has no locks."""
    try:
        fcntl.flock(descriptor, operation)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
