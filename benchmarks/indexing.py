"""A build of 34,000 small tars beside the last release's, and the memory for 2,000 columns.

Each build is a new process with the default workers, and its imports are timed too. All pages are
in memory. It needs a git clone. An argument gives another number of tars.
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import PEAK_KIB, compare, prepared, race, require, scratch
from benchmarks.release import CHECKOUT, RELEASE, unpack_release
from examples.synthetic import write_tiles

TARS, TILES = 34_000, 16
COLUMNS, MOST_MB = 2000, 500
WIDE_ROWS = 1000, 20_000
_BUILD = f"""
import sys, catalog
report = catalog.Catalog("catalog.duckdb").build(sys.argv[1], name="data")
print(report.rows, {PEAK_KIB}, catalog.__file__)
"""
_READ = f"""
import sys, pyarrow.parquet as pq
with pq.ParquetFile(sys.argv[1], memory_map=True, pre_buffer=False) as file:
    for batch in file.iter_batches(1024, use_threads=False):
        pass
print({PEAK_KIB})
"""


def build(code: Path, shards: Path, rows: int) -> int:
    """Make a new catalog with the packages in `code`. Returns the main process's peak, in bytes."""
    command = [sys.executable, "-c", _BUILD, str(shards)]
    env = os.environ | {"PYTHONPATH": str(code)}
    said = subprocess.check_output(command, cwd=scratch("indexing"), env=env, text=True)
    found, kibibytes, module = said.strip().split(maxsplit=2)
    require(Path(module).is_relative_to(code), f"the code is that of {code}")
    require(int(found) == rows, f"the catalog has {rows:,} rows")
    return int(kibibytes) << 10


def index_tars(code: Path, shards: Path, tars: int) -> int:
    build(code, shards, tars * TILES)
    return tars


def read_all(shards: Path) -> None:
    for path in shards.rglob("*.tar"):
        path.read_bytes()


def write_wide(folder: Path, rows: int) -> None:
    """One Parquet file of random float32, with pyarrow's defaults."""
    rng = np.random.default_rng(0)
    columns = {f"feature_{at}": rng.random(rows, np.float32) for at in range(COLUMNS)}
    folder.mkdir()
    pq.write_table(pa.table(columns), folder / "wide.parquet")


def main(tars: int) -> None:
    released = prepared(f"release_{RELEASE}", unpack_release)
    write = partial(write_tiles, shards=tars, rows=TILES, side=32)
    shards = prepared("workload-tiles" if tars == TARS else f"tars-{tars}", write) / "shards"
    codes = {"shardcat": CHECKOUT, RELEASE: released}
    sides = {name: partial(index_tars, code, shards, tars) for name, code in codes.items()}
    rates = race(sides, rounds=3, warm=False, reset=partial(read_all, shards))
    compare(f"indexing {tars:,} tars", rates, RELEASE, 3)
    for rows in WIDE_ROWS:
        wide = prepared(f"wide-{rows}", partial(write_wide, rows=rows))
        peak = build(CHECKOUT, wide, rows) / 1e6
        bare = int(subprocess.check_output([sys.executable, "-c", _READ, wide / "wide.parquet"]))
        print(
            f"a build of {COLUMNS:,} columns and {rows:,} rows: {peak:,.0f} MB at the peak, "
            f"against {(bare << 10) / 1e6:,.0f} MB for pyarrow only reading it in batches; "
            f"target {MOST_MB} MB {'met' if peak < MOST_MB else 'MISSED'}",
            flush=True,
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else TARS)
