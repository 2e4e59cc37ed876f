"""300 files of 512 rows in segment folders, as sub-batches of 32, with two workers."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.workloads.common import HOME, forever, resumed, script

SCRIPT, TARGET = "SHARDCAT_BENCH_PROTEIN", 10
HAS_POSITION = True
CORPUS = HOME / "workload-protein"


def prepare() -> None:
    from benchmarks.harness import prepared
    from examples.synthetic import write_protein

    prepared(CORPUS.name, partial(write_protein, shards=300, rows=512))


def _batches(module: Any, number: int) -> Iterator[int]:
    loader = module.get_nested_processed_dataloader(str(CORPUS), 32, 2, True)
    return (1 for _ in (resumed(loader) if number < 0 else forever(loader)))


def ours(number: int, work: Path) -> Iterator[int]:
    from catalog.workloads import protein

    return _batches(protein, number)


def theirs(number: int, work: Path) -> Iterator[int]:
    return _batches(script(SCRIPT, {}), number)
