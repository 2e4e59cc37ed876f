"""Write a file so that readers see all of it or none."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loaders.errors import ShardcatError, reason
from loaders.storage import stores
from loaders.storage.paths import is_url


@contextmanager
def publish(
    target: Path | str,
    *,
    durable: bool = True,
    remedy: str = "Free some space or choose another place.",
) -> Iterator[Path]:
    """Yield a scratch path that replaces `target` when the block ends well.

    The scratch name is fixed, so what a killed writer left is reused by the next one. A lock on
    it makes writers of one target take turns. `durable` also survives a power cut, at a cost.
    """
    try:
        if is_url(str(target)):
            with tempfile.TemporaryDirectory(prefix="shardcat-") as folder:
                yield (scratch := Path(folder, "upload"))
                stores.call(str(target), lambda store, key: store.put(key, scratch))
            return
        target = Path(target)
        scratch = target.with_name(f".{target.name}.partial")
        target.parent.mkdir(parents=True, exist_ok=True)
        with locked(scratch) as descriptor:
            try:
                os.ftruncate(descriptor, 0)
                yield scratch
                if durable:
                    os.fsync(descriptor)
                os.replace(scratch, target)
            except BaseException:
                scratch.unlink(missing_ok=True)
                raise
    except OSError as error:
        raise ShardcatError(f"Cannot write {target}: {reason(error)}. {remedy}") from error


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[int]:
    """Hold an exclusive lock on `path`, which its holder may rename or delete.

    Without `wait`, a lock that another holds raises BlockingIOError.
    """
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _lock(descriptor, wait)
            if _is_at(descriptor, path):
                yield descriptor
                return
        finally:
            os.close(descriptor)


def _lock(descriptor: int, wait: bool) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        raise
    except OSError:
        pass  # Some cluster file systems have no locks. A rename is atomic there all the same.


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
