"""Start each side in a process of its own, with nothing kept, and then three more times."""

import compileall
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.harness import scratch, verdict
from benchmarks.workloads.common import ONE_BATCH, RESUMED_AT

NAMES = ("tiles", "web", "retrieval", "preference", "protein")
RESTARTS = 3


def own_memory(pid: int) -> int:
    """Of a process and its descendants, in bytes. Mapped files are not counted."""
    with suppress(OSError):
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        own = sum(int(x.split()[1]) << 10 for x in lines if x.startswith(("Pss_Anon", "Pss_Shmem")))
        lists = (path.read_text().split() for path in Path(f"/proc/{pid}/task").glob("*/children"))
        return own + sum(own_memory(int(child)) for children in lists for child in children)
    return 0


def started(name: str, side: str, work: Path, number: int, env: dict[str, str]) -> dict[str, Any]:
    """The seconds from a process's start to its first batch, its rate, and its peak memory."""
    places = {"SHARDCAT_WORK": "work", "SHARDCAT_CACHE": "cache", "HF_HOME": "hf"}
    env = os.environ | env | {variable: str(work / place) for variable, place in places.items()}
    env |= {"HF_DATASETS_CACHE": str(work / "hf"), "OMP_NUM_THREADS": "1"}
    log, result, peak = work.with_suffix(".log"), work.with_suffix(".json"), 0
    command = [sys.executable, "-m", "benchmarks.workloads.child", name, side, str(number)]
    with log.open("w") as out:
        began = time.monotonic()
        child = subprocess.Popen([*command, work, result], env=env, stdout=out, stderr=out)
        while child.poll() is None:
            peak = max(peak, own_memory(child.pid))
            time.sleep(0.5)
    if child.returncode:
        raise SystemExit(log.read_text())
    found = json.loads(result.read_text())
    return {"seconds": found["first"] - began, "rate": found["rate"], "memory": peak}


def measure(name: str) -> None:
    module = import_module(f"benchmarks.workloads.{name}")
    env = module.prepare() or {}
    sides = ["ours", "theirs"] if os.environ.get(module.SCRIPT) else ["ours"]
    folders = {side: scratch(f"{name}-{side}") for side in sides}
    runs: dict[str, list[dict[str, Any]]] = {side: [] for side in sides}
    disk = {}
    for number in range(1 + RESTARTS):
        for side, work in folders.items():
            runs[side].append(started(name, side, work, number, env))
            if not number:
                disk[side] = sum(path.stat().st_size for path in work.rglob("*") if path.is_file())
    restarts = {side: [run["seconds"] for run in each[1:]] for side, each in runs.items()}
    for _ in range(getattr(module, "RESTARTS", RESTARTS) - RESTARTS):
        for side, work in folders.items():
            restarts[side].append(started(name, side, work, 1, env | ONE_BATCH)["seconds"])
    medians = {}
    for side, (first, *later) in runs.items():
        rates = [run["rate"] for run in later]
        medians[side] = statistics.median(restarts[side]), statistics.median(rates)
        print(
            f"{name}, {side}: first batch {first['seconds']:.1f} s, "
            f"restart {medians[side][0]:.2f} s, "
            f"{medians[side][1]:,.0f}/s, memory {first['memory'] >> 20:,} MiB at first and "
            f"{max(run['memory'] for run in later) >> 20:,} later, disk {disk[side] >> 20:,} MiB",
            flush=True,
        )
    if len(sides) == 1:
        print(f"Skipped a comparison: {module.SCRIPT} is not set.", flush=True)
        return
    (our_start, our_rate), (their_start, their_rate) = medians.values()
    restart, rate, target = their_start / our_start, our_rate / their_rate, module.TARGET
    print(f"{name}, restart: {restart:.2f}x the script{verdict(1, restart >= 1)}")
    print(f"{name}, rate: {rate:.2f}x the script{verdict(target, rate >= target)}", flush=True)
    if getattr(module, "HAS_POSITION", False):
        ours, theirs = (started(name, s, work, -1, env)["seconds"] for s, work in folders.items())
        print(f"{name}, restart at step {RESUMED_AT:,}: {ours:.1f} s against {theirs:.1f} s")


for package in "catalog", "loaders":  # As pip does for an installed one, and has done for torch.
    compileall.compile_dir(Path(__file__).parents[2] / package, quiet=1)
for each in os.environ.get("SHARDCAT_BENCH_WORKLOADS", "").split() or NAMES:
    measure(each)
