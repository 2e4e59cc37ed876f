"""Gather scans and commit them every so often, so that memory and lost work both stay small."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from catalog.build.scan import ShardScan
from catalog.db.locks import LockedError
from loaders.errors import ShardcatError

_MOST_BYTES = 96 << 20
_FIRST_SECONDS = 2.0
_MOST_SECONDS = 30.0


@contextmanager
def saving(commit: Callable[[list[ShardScan]], None]) -> Iterator[Callable[[ShardScan], None]]:
    """Yield a function that takes scans. `commit` gets them, and is called at least once.

    If the block fails or is interrupted, the scans so far are still committed.
    """
    pending: list[ShardScan] = []
    size, started = 0, time.monotonic()
    due = started + _FIRST_SECONDS

    def add(scan: ShardScan) -> None:
        nonlocal pending, size, due
        pending.append(scan)
        arrays = (field.held for field in scan.fields().values())
        size += 24 * scan.rows + sum(array.get_total_buffer_size() for array in arrays)
        if size > _MOST_BYTES or time.monotonic() > due:
            scans, pending = pending, []
            try:
                commit(scans)
                size = 0
            except LockedError:
                # Someone's query should not end a long scan while there is room to go on.
                if size > _MOST_BYTES:
                    raise
                pending = scans
            now = time.monotonic()
            due = now + min(now - started, _MOST_SECONDS)

    try:
        yield add
    except BaseException:
        if pending:
            with suppress(ShardcatError):
                commit(pending)
        raise
    commit(pending)
