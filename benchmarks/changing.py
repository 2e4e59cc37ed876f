"""`catalog remaining` and `Weighted` on 100M rows, beside the time that writing the manifest took.

Each step runs in a process of its own, with DuckDB limited to 2 GB.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.harness import prepared, require, scratch, verdict
from benchmarks.ordering import ROWS, watching_memory, write_manifests
from catalog import Catalog
from loaders import Loader, ManifestDataset, Weighted

_PLAIN = "SELECT sample_id, (1 + row_idx % 7)::TINYINT AS tokens FROM samples"


def measure(step: str, corpus: Path, path: Path) -> None:
    catalog = Catalog(corpus / "catalog.duckdb")
    if step == "remaining":
        loader = Loader(ManifestDataset(path), 1024, shuffle=True)
        loader.skip(half := len(loader) // 2)
    with watching_memory() as memory:
        start = time.perf_counter()
        if step == "plain":
            catalog.manifest(_PLAIN, path)
        elif step == "mixed":
            catalog.mix({corpus / "large": 3, corpus / "small": 1}, path, size=ROWS)
        elif step == "remaining":
            rest = catalog.remaining(path, loader.state_dict(), path.with_name("rest"))
        else:
            next(iter(Loader(ManifestDataset(path), 256, shuffle=Weighted("tokens"))))
        seconds = time.perf_counter() - start
    if step == "remaining":
        require(rest.rows == ROWS - 1024 * half, "the rows that were not seen remain")
    print(json.dumps([seconds, max(memory)]))


def run(corpus: Path, step: str, path: Path) -> list[float]:
    command = [sys.executable, "-m", __spec__.name, step, str(corpus), str(path)]
    figures: list[float] = json.loads(subprocess.check_output(command))
    return figures


def main() -> None:
    timed, work = partial(run, prepared("ordering", write_manifests)), scratch("changing")
    os.environ |= {"SHARDCAT_CACHE": str(work / "cache"), "SHARDCAT_MEMORY_LIMIT": "2GB"}
    for kind in "plain", "mixed":
        writing, _ = timed(kind, work / kind)
        seconds, peak = timed("remaining", work / kind)
        print(
            f"remaining, half of 100M, {kind}: {seconds:.1f} s, {seconds / writing:.2f}x the "
            f"{writing:.1f} s of writing it{verdict(3, seconds <= 3 * writing)}; "
            f"{peak / 1e6:.0f} MB of private memory at the peak, limit 2,000",
            flush=True,
        )
    first, peak = timed("weighted", work / "plain")
    later = statistics.median(timed("weighted", work / "plain")[0] for _ in range(3))
    print(
        f"first batch of 100M, Weighted: {first:.1f} s with the pass over the weights, in "
        f"{peak / 1e6:.0f} MB; {later:.2f} s after it, target 1 s"
    )


if __name__ == "__main__":
    measure(sys.argv[1], *map(Path, sys.argv[2:])) if sys.argv[1:] else main()
