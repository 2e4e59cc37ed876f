"""Run the named benchmarks, or all of them, each in a process of its own."""

import argparse
import os
import platform
import shutil
import subprocess
import sys

from benchmarks.harness import CORES, HOME, SCRATCH, on_cores

NAMES = (
    *("getitems", "text", "tokens", "megatron", "mds", "tiles", "photos", "dino", "sound"),
    *("protein", "workloads", "tsv", "language", "language_memory", "curation", "cold", "release"),
    *("shards", "many_datasets", "selecting", "selecting_large", "mix_large"),
    *("packing", "pictures", "billion", "ordering", "changing", "inspecting"),
    *("remote", "latency", "cache", "many_shards", "many_tars", "mixing"),
    *("indexing", "zips", "coco", "spans", "scrubbing", "viewing", "gil"),
    *("first_batch", "large_file"),
)


def passes(name: str) -> bool:
    """A benchmark that fails leaves its scratch files, until the next one passes."""
    env = os.environ | {"SHARDCAT_CACHE": str(HOME / "cache")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], env=env).returncode:
        return False
    shutil.rmtree(SCRATCH, ignore_errors=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"no benchmark {', '.join(sorted(unknown))}")
    print(f"{platform.platform()}, {CORES} cores, Python {platform.python_version()}")
    print(f"Corpora are kept in {HOME} ($SHARDCAT_BENCH_DIR).", flush=True)
    with on_cores(CORES):
        failed = [name for name in names if not passes(name)]
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


main()
