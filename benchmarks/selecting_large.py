"""An eighth of the tokens from 22M and from 220M rows, with DuckDB limited to 4 GB."""

import os
from functools import partial
from pathlib import Path

from benchmarks.harness import compare, prepared, race, require, scratch
from benchmarks.selecting import build_web, select_command
from examples.synthetic import write_web


def write_catalog(folder: Path, shards: int) -> None:
    write_web(folder, shards, 100_000, documents=False)
    build_web(folder, folder / "catalog.duckdb")


def main() -> None:
    os.environ["SHARDCAT_MEMORY_LIMIT"] = "4GB"
    work, sides = scratch("selecting-large"), {}
    for name, shards, tokens in (("22M rows", 220, "2.5B"), ("220M rows", 2200, "25B")):
        corpus = prepared(f"web-{shards}", partial(write_catalog, shards=shards))
        db = corpus / "catalog.duckdb"
        sides[name] = partial(select_command, corpus, db, tokens, work / name, "--by", "score")
        print(f"catalog, {name}: {db.stat().st_size / shards / 100_000:.1f} bytes a row")
    rates = race(sides, rounds=3, warm=False)
    small, large = ((work / name).stat().st_size for name in sides)
    require(8 < large / small < 12, "ten times the budget gives about ten times the rows")
    compare("select, speed on a tenth of the rows", rates, "220M rows", None, ours="22M rows")


if __name__ == "__main__":
    main()
