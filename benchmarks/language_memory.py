"""The memory that planning a language model's batches takes, as the manifest grows tenfold."""

import os
import subprocess
import sys
from itertools import islice

from benchmarks.harness import prepared, scratch
from benchmarks.megatron import write_documents
from benchmarks.ordering import watching_memory
from catalog import Catalog
from loaders import Budget, Loader, ManifestDataset, Pack, Pad

SIZES = 2_000_000, 20_000_000
RULES = {
    "Pack": (Pack("input_ids", 4096), None),
    "Pack(whole=True)": (Pack("input_ids", 4096, whole=True), None),
    "Budget with Pad": (Budget("tokens", 16_384), Pad({"input_ids": 0})),
}


def measure(path: str, name: str) -> None:
    rule, pad = RULES[name]
    with watching_memory() as memory:
        loader = Loader(ManifestDataset(path), 8, shuffle=True, batching=rule, collate_fn=pad)  # type: ignore[arg-type]
        sum(1 for _ in islice(loader, 500))
    print(max(memory) - memory[0] >> 20)


def main() -> None:
    work = scratch("language-memory")
    os.environ["SHARDCAT_CACHE"] = str(work / "cache")
    (catalog := Catalog(work / "catalog.duckdb")).build(prepared("megatron", write_documents))
    fitting = "samples WHERE tokens <= 4096"
    for size in SIZES:
        repeats = -(-size // catalog.query(f"SELECT count(*) FROM {fitting}")[0][0].as_py())
        sql = f"SELECT sample_id, tokens FROM range({repeats}), {fitting}"
        catalog.manifest(sql, work / str(size))
    for name in RULES:
        commands = ([sys.executable, "-m", __spec__.name, f"{work}/{n}", name] for n in SIZES)
        small, large = (int(subprocess.check_output(command)) for command in commands)
        print(f"{name}: {small} MiB at the peak for 2M rows, and {large} MiB for 20M", flush=True)


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
