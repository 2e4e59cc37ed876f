"""How commands grow with eight times the datasets, each of which has a column of its own."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import prepared, race, require, scratch, verdict
from catalog import Catalog

FEW, MANY = 25, 200
ROWS = 100
CHOSEN = 1000
TARGET = 12
"""Linear growth would be 8x, and quadratic 64x."""


def write_datasets(folder: Path) -> None:
    """One more dataset than MANY, and a catalog of the first FEW and of the first MANY."""
    rng, catalog = np.random.default_rng(0), Catalog(folder / f"{MANY}.duckdb")
    for number in range(MANY + 1):
        dataset = folder / f"d{number}"
        dataset.mkdir(parents=True)
        columns = {"score": rng.random(ROWS), f"own_{number}": np.arange(ROWS)}
        pq.write_table(pa.table(columns), dataset / "0.parquet")
        if number == FEW:
            shutil.copy(catalog.path, folder / f"{FEW}.duckdb")
        if number < MANY:
            catalog.build(dataset)


def commands(folder: Path, count: int) -> dict[str, Callable[[], bool]]:
    """Each runs on a copy of the catalog of `count` datasets, and says whether it was right."""
    work, rows = scratch(f"many-datasets-{count}"), count * ROWS
    cat = Catalog(shutil.copy(folder / f"{count}.duckdb", work))
    cat.build(name="d0")  # The catalog may be from a run of another version.
    everything = partial(cat.manifest, "SELECT sample_id FROM samples", work / "all")
    best = partial(cat.select, work / "best", rows=CHOSEN, by="score")
    manifest = everything()

    def build_one_more() -> bool:
        report = cat.build(folder / f"d{MANY}")
        cat.drop(report.dataset)
        return report.rows == ROWS

    return {
        "count(*)": lambda: cat.query("SELECT count(*) FROM samples")[0].to_pylist() == [rows],
        "query -o": lambda: everything().rows == rows,
        "select": lambda: best().rows == CHOSEN,
        "show": lambda: cat.show()["rows"] == rows,
        "show MANIFEST": lambda: cat.show(manifest)["rows"] == rows,
        "build and drop one more": build_one_more,
    }


def checked(name: str, command: Callable[[], bool]) -> float:
    require(command(), f"{name} gives the right number of rows")
    return 1


def main() -> None:
    folder = prepared("many-datasets", write_datasets)
    sides = {str(count): commands(folder, count) for count in (FEW, MANY)}
    for name in sides[str(FEW)]:
        rates = race({side: partial(checked, name, own[name]) for side, own in sides.items()}, 3)
        few, many = (1 / rates[side].median for side in sides)
        print(
            f"{name}, {MANY} datasets against {FEW}: {many / few:.1f}x the time "
            f"({many:.2f} s against {few:.2f} s){verdict(TARGET, many / few <= TARGET)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
