"""15% of the tokens of 10,000 .jsonl.zst shards of 200 documents, by score in 576 domains.

Each start selects another budget into a new folder. The rate is of the corpus's documents.
"""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path

from benchmarks.workloads.common import HOME, script

SCRIPT, TARGET = "SHARDCAT_BENCH_WEB", 1
CORPUS, SHARDS, ROWS = HOME / "workload-web", 10_000, 200


def prepare() -> None:
    from benchmarks.harness import prepared
    from examples.synthetic import write_web

    prepared(CORPUS.name, partial(write_web, shards=SHARDS, rows=ROWS))


def _flags(number: int, work: Path) -> list[str]:
    domains = (
        "--domains_dir domains_topics domains_formats --domain_suffix __choice.npy __choice.npy"
    )
    flags = f"--num_tokens {270_000_000 + number} -w 2 --annotations_dir scores {domains}".split()
    return [
        str(CORPUS),
        str(work / f"out{number}"),
        *flags,
        "--ref_distribution",
        str(CORPUS / "weights.json"),
    ]


def ours(number: int, work: Path) -> Iterator[int]:
    from catalog.workloads import web

    web.main(_flags(number, work))
    yield SHARDS * ROWS


def theirs(number: int, work: Path) -> Iterator[int]:
    import_module("benchmarks.mds_peer")  # So that datatools can import MDS's library.
    module = script(SCRIPT, {})
    parser = module.ArgumentParser()
    parser.add_arguments(module.DatasetOptions, dest="folders")
    parser.add_arguments(module.SelectOptions, dest="budget")
    options = parser.parse_args(_flags(number, work))
    module.select(options.folders, options.budget)
    yield SHARDS * ROWS
