"""`annotate --sql` with regular expressions, beside DuckDB on the same text in memory, on one core.

Shardcat's time is the whole command: it reads Parquet, writes and syncs the results, and commits.
DuckDB's is one query, from an Arrow table to an Arrow table.
Two more lines tell where the rest of the time goes: one has no Parquet, and one has no Shardcat.
"""

import os
import uuid
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import compare, on_cores, prepared, race, require, scratch
from catalog import Catalog
from examples.synthetic import write_text

SHARDS, ROWS = 4, 40_000
EMAIL = r"regexp_replace(text, '[\w.+-]+@[\w-]+(\.[\w-]+)+', '<EMAIL>', 'g')"
IP = r"\b((25[0-5]|2[0-4]\d|1?\d?\d)\.){3}(25[0-5]|2[0-4]\d|1?\d?\d)\b"
PHONE = r"(\+1[ .-]?)?(\(\d{3}\) ?|\b\d{3}[ .-])\d{3}[ .-]\d{4}\b"
ALL_THREE = (
    f"regexp_replace(regexp_replace({EMAIL}, '{IP}', '<IP>', 'g'), '{PHONE}', '<PHONE>', 'g')"
)
"""The cookbook's expression for personal data."""


def write_pages(folder: Path, rows: int = ROWS) -> None:
    """Pages of about 1 KB. One in ten has an address of each kind."""
    write_text(folder, SHARDS, rows)
    rng = np.random.default_rng(0)
    for path in sorted(folder.iterdir()):
        texts = pq.read_table(path)["text"].to_pylist()
        for at in np.flatnonzero(rng.random(rows) < 0.1).tolist():
            contact = f" user{at}@example.org 192.0.2.{at % 256} 555-010-{at % 10_000:04} "
            half = len(texts[at]) // 2
            texts[at] = texts[at][:half] + contact + texts[at][half:]
        pq.write_table(pa.table({"text": texts}), path)


def as_arrow_shards(corpus: Path) -> Catalog:
    """A catalog of the same text, uncompressed."""
    folder = scratch("scrubbing-arrow")
    for path in corpus.iterdir():
        table = pq.read_table(path)
        with pa.ipc.new_file(folder / f"{path.stem}.arrow", table.schema) as writer:
            writer.write_table(table)
    catalog = Catalog(scratch("scrubbing-arrow-catalog") / "catalog.duckdb")
    catalog.build(folder, name="pages", workers=1)
    return catalog


def bare_loop(corpus: Path, folder: Path, connection: duckdb.DuckDBPyConnection) -> None:
    """Read each shard, run the expression as it is written, and write and sync an Arrow file."""
    for path in sorted(corpus.iterdir()):
        shard = pq.ParquetFile(path, memory_map=True).read(use_threads=False)
        clean = connection.from_arrow(shard).select(f"{EMAIL} AS clean").to_arrow_table()
        with pa.OSFile(str(folder / f"{uuid.uuid4()}.arrows"), "wb") as file:
            with pa.ipc.new_stream(file, clean.schema) as writer:
                writer.write_table(clean)
            os.fsync(file.fileno())


def measure(corpus: Path) -> None:
    os.environ["SHARDCAT_THREADS"] = "1"
    catalog = Catalog(scratch("scrubbing") / "catalog.duckdb")
    catalog.build(corpus, name="pages", workers=1)
    pages = pa.concat_tables(map(pq.read_table, sorted(corpus.iterdir())))
    connection = duckdb.connect(config={"threads": 1})
    connection.register("pages", pages)
    print(f"{len(pages):,} pages, {pages.nbytes / 1e6:.0f} MB", flush=True)
    last: dict[str, pa.Table] = {}

    def ours(expression: str) -> float:
        catalog.annotate("pages", sql=expression, as_="clean", redo=True, workers=1)
        return float(pages.nbytes / 1e6)

    def theirs(expression: str) -> float:
        last["clean"] = connection.sql(f"SELECT {expression} AS clean FROM pages").to_arrow_table()
        return float(pages.nbytes / 1e6)

    for name, expression, target in (
        ("one pattern", EMAIL, 0.7),
        ("three patterns", ALL_THREE, None),
    ):
        sides = {"shardcat": partial(ours, expression), "DuckDB": partial(theirs, expression)}
        compare(f"--sql with {name}, one core, in MB", race(sides, 3, False), "DuckDB", target)
        connection.register("expected", last["clean"])
        expected = connection.sql("SELECT strlen(clean) FROM expected").to_arrow_table()[0]
        found = catalog.query("SELECT clean_length FROM samples ORDER BY dataset_row")[0]
        require(found.equals(expected), "each page has DuckDB's length")

    unpacked, folder = as_arrow_shards(corpus), scratch("scrubbing-bare")

    def ours_unpacked() -> float:
        unpacked.annotate("pages", sql=EMAIL, as_="clean", redo=True, workers=1)
        return float(pages.nbytes / 1e6)

    def bare() -> float:
        bare_loop(corpus, folder, connection)
        return float(pages.nbytes / 1e6)

    rates = race({"arrow": ours_unpacked, "bare": bare, "DuckDB": partial(theirs, EMAIL)}, 3, False)
    compare("--sql with one pattern, from Arrow shards, in MB", rates, "DuckDB", None, "arrow")
    compare("A bare pyarrow and DuckDB loop with one pattern, in MB", rates, "DuckDB", None, "bare")


if __name__ == "__main__":
    with on_cores(1):
        measure(prepared("contacts", write_pages))
