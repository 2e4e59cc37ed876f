"""One start of one side: `NAME SIDE NUMBER WORK RESULT`. It imports only what that side needs.

The start with the number -1 goes on from a saved position.
"""

import json
import os
import sys
import time
from importlib import import_module
from pathlib import Path

from benchmarks.workloads.common import ONE_BATCH

WARM_SECONDS, TIMED_SECONDS = 3, 10


def main(name: str, side: str, number: str, work: str, result: str) -> None:
    """A side yields the size of each batch. One that ends after its first is timed whole."""
    began = time.monotonic()
    sizes = getattr(import_module(f"benchmarks.workloads.{name}"), side)(int(number), Path(work))
    count, first = next(sizes), time.monotonic()
    rate, since = count / (first - began), None
    for size in () if ONE_BATCH.items() <= os.environ.items() else sizes:
        if since is not None:
            count += size
            rate = count / (seconds := time.monotonic() - since)
            if seconds > TIMED_SECONDS:
                break
        elif time.monotonic() > first + WARM_SECONDS:
            count, since = 0, time.monotonic()
    Path(result).write_text(json.dumps({"first": first, "rate": rate}))


if __name__ == "__main__":
    main(*sys.argv[1:])
