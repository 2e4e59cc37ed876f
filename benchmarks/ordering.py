"""The first shuffled batch of a 100M-row manifest: its time, fresh and resumed, and its memory."""

import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks.harness import prepared, require, scratch
from catalog import Catalog

ROWS = 100_000_000
CASES = (
    ("plain", "shuffle"),
    ("mixed", "shuffle"),
    ("mixed", "Blocks"),
    ("mixed", "Shards"),
    ("mixed", "GroupBy"),
    ("plain", "Pack"),
)


def write_manifests(folder: Path) -> None:
    """Rows of four tokens in 100 shards; all of them; and two parts mixed 3 to 1, one repeating."""
    (folder / "shards").mkdir(parents=True)
    rng = np.random.default_rng(0)
    for shard in range(100):
        np.save(folder / f"shards/{shard:03}", rng.integers(256, size=ROWS // 25, dtype="u1"))
    catalog = Catalog(folder / "catalog.duckdb")
    catalog.build(folder / "shards", window=4)
    catalog.manifest("SELECT sample_id, tokens::TINYINT AS tokens FROM samples", folder / "plain")
    for name, where in (("large", "shard_index < 90"), ("small", "shard_index >= 90")):
        catalog.manifest(f"SELECT sample_id FROM samples WHERE {where}", folder / name)
    catalog.mix({folder / "large": 3, folder / "small": 1}, folder / "mixed", size=ROWS)


def private_bytes() -> int:
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024


@contextmanager
def watching_memory() -> Iterator[list[int]]:
    """Samples of private memory. The system's own peak would count the mapped files' pages too."""
    samples, done = [private_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(private_bytes())

    threading.Thread(target=watch, daemon=True).start()
    yield samples
    done.set()


def measure(path: str, rule: str, share: float) -> None:
    """In a fresh process, from opening the manifest to holding a batch."""
    from loaders import Blocks, GroupBy, Loader, ManifestDataset, Pack, Shards

    batching = {"GroupBy": GroupBy("component"), "Pack": Pack("tokens", 8)}.get(rule)
    shuffle = {"Blocks": Blocks(1000, 16), "Shards": Shards()}.get(rule, True)
    with watching_memory() as memory:
        start = time.perf_counter()
        dataset = ManifestDataset(path)
        loader = Loader(dataset, 256, shuffle=shuffle, batching=batching)  # type: ignore[arg-type]
        loader.load_state_dict(loader.state_dict() | {"step": int(len(loader) * share)})
        batches = iter(loader)
        first = next(batches)
        seconds = time.perf_counter() - start
    require(len(dataset) == ROWS and len(first["tokens"]) == 256, "a whole batch comes")
    for _ in range(500):
        next(batches)
    print(json.dumps([seconds, private_bytes() - memory[0], max(memory) - memory[0]]))


def time_next_epoch(path: Path) -> None:
    """Read from the middle of an epoch until the next is planned, and then start that one."""
    from loaders import Loader, ManifestDataset, Pack

    loader = Loader(ManifestDataset(path), 256, shuffle=True, batching=Pack("tokens", 8))
    loader.load_state_dict(loader.state_dict() | {"step": len(loader) // 2})
    batches, steps = iter(loader), 0
    while steps < 10 or any(thread.name == "shardcat-ahead" for thread in threading.enumerate()):
        require(next(batches, None) is not None, "the next epoch is planned before this one ends")
        steps += 1
    loader.set_epoch(1)
    start = time.perf_counter()
    next(iter(loader))
    print(
        f"next epoch of 100M, Pack: {time.perf_counter() - start:.2f} s to its first batch; "
        f"planned while {steps / len(loader):.1%} of an epoch was read",
        flush=True,
    )


def main() -> None:
    folder = prepared("ordering", write_manifests)
    os.environ["SHARDCAT_CACHE"] = str(scratch("ordering-cache"))  # No index of an earlier run.
    for name in ("plain", "mixed"):
        print(f"manifest, {name}: {(folder / name).stat().st_size / ROWS:.1f} bytes a row")
    for name, rule in CASES:

        def run(share: float, name: str = name, rule: str = rule) -> list[float]:
            command = [sys.executable, "-m", __spec__.name, str(folder / name), rule, str(share)]
            figures: list[float] = json.loads(subprocess.check_output(command))
            return figures

        once, _, peak = run(0)
        fresh, resumed = zip(*((run(0), run(0.9)) for _ in range(3)), strict=True)
        seconds = [statistics.median(figures[0] for figures in side) for side in (fresh, resumed)]
        memory = max(figures[1] for figures in (*fresh, *resumed))
        print(
            f"first batch of 100M, {name}, {rule}: {seconds[0]:.2f} s fresh, {seconds[1]:.2f} s at "
            f"90%, {once:.2f} s the first time; private memory {peak / 1e6:.0f} MB at that time's "
            f"peak, {memory / 1e6:.0f} MB after 500 batches",
            flush=True,
        )
    time_next_epoch(folder / "plain")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1], sys.argv[2], float(sys.argv[3]))
    else:
        main()
