"""34,000 tars of 16 tiles of 32 pixels, with a split and one magnification of four."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.workloads.common import HOME, resumed, script

SCRIPT, TARGET = "SHARDCAT_BENCH_TILES", 1
HAS_POSITION = True
RESTARTS = 21  # Importing torch is most of either side's time, and varies by more than they differ.
CORPUS = HOME / "workload-tiles"


def prepare() -> None:
    from benchmarks.harness import prepared
    from examples.synthetic import write_tiles

    prepared(CORPUS.name, partial(write_tiles, shards=34_000, rows=16, side=32))


def _batches(module: Any, number: int) -> Iterator[int]:
    spec = f"openpath:glob={CORPUS}/shards/w*/*.tar:split={CORPUS}/train_slides.txt:mag=20"
    loader = module.make_openpath_loader(spec, 64, 2, lambda tile: tile.tobytes(), len)
    return resumed(loader) if number < 0 else iter(loader)


def ours(number: int, work: Path) -> Iterator[int]:
    from catalog.workloads import tiles

    return _batches(tiles, number)


def theirs(number: int, work: Path) -> Iterator[int]:
    return _batches(script(SCRIPT, {}), number)
