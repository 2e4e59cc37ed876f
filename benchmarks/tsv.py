"""Building a TSV of base64 images of 30 KB, beside finding its lines, on one core."""

import base64
from pathlib import Path

import numpy as np

from benchmarks.harness import compare, on_cores, prepared, race, scratch
from catalog import Catalog
from examples.synthetic import picture

ROWS = 25_000


def write_rows(folder: Path) -> None:
    folder.mkdir()
    image = base64.b64encode(picture(np.random.default_rng(0), 400))
    with (folder / "rows.tsv").open("wb") as file:
        file.writelines(b"source\t%s\t%d\n" % (image, row) for row in range(ROWS))


def main() -> None:
    path = prepared("tsv", write_rows) / "rows.tsv"
    megabytes = path.stat().st_size / 1e6

    def build() -> float:
        catalog = Catalog(scratch("tsv") / "catalog.duckdb")
        catalog.build(path, columns="name,image,number", base64="image")
        return megabytes

    def lines() -> float:
        with path.open("rb", 1 << 20) as file:
            return sum(map(len, file)) / 1e6

    with on_cores(1):
        rates = race({"shardcat": build, "Python's lines": lines})
    compare("TSV build, in MB", rates, "Python's lines", None)


if __name__ == "__main__":
    main()
