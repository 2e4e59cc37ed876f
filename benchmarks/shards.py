"""How a build grows: its time with ten times the shards, and its memory with ten times the rows."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import PEAK_KIB, prepared, race, require, scratch, verdict
from catalog import Catalog
from loaders import storage

SHARDS = (1_000, 10_000)
ROWS = (2_000_000, 20_000_000)
TARGET = 12

_PEAK = f"""
import sys
from catalog import Catalog
Catalog(sys.argv[1]).build(sys.argv[2], workers=1)
print({PEAK_KIB})
"""


def write_scores(folder: Path, shards: int, rows: int) -> None:
    """Parquet whose columns are all indexed, which is the most work for the catalog."""
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True)
    for shard in range(shards):
        columns = {
            "id": np.arange(rows) + shard * rows,
            "tokens": rng.integers(1, 2048, rows),
            "score": rng.random(rows),
        }
        pq.write_table(pa.table(columns), folder / f"part_{shard}.parquet")


def corpus(shards: int, rows: int) -> Path:
    return prepared(f"scores-{shards}x{rows}", partial(write_scores, shards=shards, rows=rows))


def time_builds() -> None:
    folders = {count: corpus(count, 100) for count in SHARDS}
    built: dict[int, Catalog] = {}

    def build(count: int) -> int:
        built[count] = Catalog(scratch(f"shards-{count}") / "catalog.duckdb")
        # One process on both sides, or the larger would be flattered by its pool.
        report = built[count].build(folders[count], workers=1)
        require((report.shards, report.rows) == (count, 100 * count), "every row is indexed")
        return 1

    build(SHARDS[0])  # Imports are no part of either.
    rates = race({str(count): partial(build, count) for count in SHARDS}, rounds=3, warm=False)
    few, many = (1 / rate.median for rate in rates.values())
    print(
        f"build, {SHARDS[1]:,} shards: {many / few:.1f}x the time of {SHARDS[0]:,}; {many:.2f} s "
        f"against {few:.2f} s{verdict(TARGET, many <= TARGET * few)}",
        flush=True,
    )
    time_rebuild(built[SHARDS[1]], folders[SHARDS[1]])


def time_rebuild(catalog: Catalog, folder: Path) -> None:
    opened = mock.Mock(side_effect=lambda *_: require(False, "a rebuild opens no shard"))
    with mock.patch.multiple(storage, open_file=opened, map_file=opened, read_range=opened):
        sides = {"rebuild": lambda: catalog.build(folder, workers=1).shards}
        rate = race(sides, rounds=3, warm=False)["rebuild"].median
    print(
        f"unchanged rebuild, {SHARDS[1]:,} shards: {SHARDS[1] / rate:.2f} s; "
        f"{opened.call_count} shards opened",
        flush=True,
    )


def peak_megabytes(rows: int) -> float:
    paths = (scratch("shards-memory") / "catalog.duckdb", corpus(rows // 100_000, 100_000))
    return int(subprocess.check_output([sys.executable, "-c", _PEAK, *paths])) * 1024 / 1e6


def main() -> None:
    time_builds()
    if sys.platform == "linux":
        few, many = map(peak_megabytes, ROWS)
        print(
            f"build, {ROWS[1]:,} rows: {many / few:.2f}x the peak memory of {ROWS[0]:,}; "
            f"{many:,.0f} MB against {few:,.0f} MB"
        )


if __name__ == "__main__":
    main()
