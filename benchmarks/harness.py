"""Corpora that are written once, timing in turns, and the lines that report it."""

import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from catalog import Catalog

HOME = Path(os.environ.get("SHARDCAT_BENCH_DIR") or Path(tempfile.gettempdir()) / "shardcat-bench")
SCRATCH = HOME / "shardcat-scratch"  # Removed whole, so not a name that a user may have there.
ROUNDS = 5
CORES = 2
PEAK_KIB = 'open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]'
"""An expression for a child's script. Its ru_maxrss starts at its parent's, and VmHWM does not."""
_WITH_WORKERS = f" with {CORES} workers"


def prepared(name: str, write: Callable[[Path], object]) -> Path:
    """The folder HOME/name, filled by `write` unless an earlier run finished it."""
    folder, done = HOME / name, HOME / f"{name}.done"
    if not done.exists():
        shutil.rmtree(folder, ignore_errors=True)
        HOME.mkdir(parents=True, exist_ok=True)
        write(folder)
        done.touch()
    return folder


def scratch(name: str) -> Path:
    """An empty folder."""
    folder = SCRATCH / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def require(holds: bool, claim: str) -> None:
    """A benchmark of wrong rows means nothing."""
    if not holds:
        raise SystemExit(f"Check failed: {claim}")


@dataclass(frozen=True)
class Rates:
    """Units a second, in each round."""

    rounds: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)


def race(
    sides: Mapping[str, Callable[[], float]],
    rounds: int = ROUNDS,
    warm: bool = True,
    reset: Callable[[], object] = lambda: None,
) -> dict[str, Rates]:
    """Time the sides in turns. Each returns how many units it did.

    With `warm`, each runs untimed just before it is timed, so that all find their pages in memory.
    `reset` runs untimed too, so that no side pays for what the last one left.
    """
    rates = {name: Rates([]) for name in sides}
    for _ in range(rounds):
        for name, run in sides.items():
            if warm:
                run()
            reset()
            start = time.perf_counter()
            units = run()
            rates[name].rounds.append(units / (time.perf_counter() - start))
    return rates


def both_ways(
    peer: str, side: Callable[[int], Callable[[], float]]
) -> dict[str, Callable[[], float]]:
    """A peer with no workers, and with one for each core. `compare` takes the faster."""
    return {peer: side(0), peer + _WITH_WORKERS: side(CORES)}


@contextmanager
def on_cores(count: int) -> Iterator[None]:
    """Keep this thread, and the threads and processes that it starts, to so many cores."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def compare(
    work: str, rates: Mapping[str, Rates], peer: str, target: float | None, ours: str = "shardcat"
) -> None:
    """Print the median of the rounds' ratios, their spread, and both median rates."""
    peer = max({peer, peer + _WITH_WORKERS} & rates.keys(), key=lambda name: rates[name].median)
    ratios = [a / b for a, b in zip(rates[ours].rounds, rates[peer].rounds, strict=True)]
    ratio = statistics.median(ratios)
    outcome = "" if target is None else verdict(target, ratio >= target)
    print(
        f"{work}: {ratio:.2f}x {peer} ({min(ratios):.2f} to {max(ratios):.2f}); "
        f"{_rate(rates[ours].median)} against {_rate(rates[peer].median)}{outcome}",
        flush=True,
    )


def verdict(target: float, met: bool) -> str:
    """The end of a line that reports a figure with a target."""
    return f"; target {target:g}x {'met' if met else 'MISSED'}"


def _rate(rate: float) -> str:
    return f"{rate:,.0f}/s" if rate >= 20 else f"{1 / rate:.2f} s"


def baseline(variable: str, *absent: str) -> ModuleType | None:
    """Another project's script, if the environment variable gives its path.

    The modules in `absent` are stood in for: the script imports them, but not for the part timed.
    """
    path = os.environ.get(variable)
    if not path:
        print(f"Skipped a comparison: {variable} is not set.", flush=True)
        return None
    first, _, rest = Path(path).read_text().partition("\n")
    module = sys.modules[variable] = ModuleType(variable)
    sys.modules.update({name: mock.MagicMock() for name in absent})
    # A copy may be headed by its file name.
    exec(rest if first.endswith(".py") else f"{first}\n{rest}", vars(module))
    return module


def all_rows(name: str, *paths: Path, **options: Any) -> Path:
    """A manifest of every row, from a catalog of its own."""
    work = scratch(name)
    catalog = Catalog(work / "catalog.duckdb")
    catalog.build(*paths, name=name, **options)
    return Path(catalog.manifest("SELECT sample_id FROM samples", work / "all.manifest"))


def drain(batches: Iterable[Any], count: int, rows: int) -> Callable[[], float]:
    """A side of a race that takes `count` more batches of `rows` rows, over as many epochs."""

    def forever() -> Iterator[Any]:
        while True:
            yield from batches

    stream = forever()
    return lambda: rows * sum(1 for _ in islice(stream, count))


def drop_pages(folder: Path) -> None:
    """Make the system forget these files' pages. It keeps those that are mapped."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
