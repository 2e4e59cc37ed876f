"""Shuffled reads of every column of 10,000 shards with four sidecars each, beside 200 such shards.

Both corpora have the same number of rows. The cache is filled, and all pages are in memory.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.harness import compare, drain, prepared, race, require
from catalog import Catalog
from examples.synthetic import write_web
from loaders import Loader, ManifestDataset

FEW, MANY, ROWS, BATCH = 200, 10_000, 1_000_000, 256
_SIDECARS = {
    "length": "tokens/*.npy",
    "score": "scores/*.npy",
    "topic": "domains_topics/*__choice.npy",
    "style": "domains_formats/*__choice.npy",
}


def write(folder: Path, shards: int) -> None:
    write_web(folder, shards, ROWS // shards)
    catalog = Catalog(folder / "catalog.duckdb")
    sidecars = {name: folder / pattern for name, pattern in _SIDECARS.items()}
    catalog.build(folder / "documents", sidecar=sidecars)
    catalog.manifest("SELECT sample_id FROM samples", folder / "all")


def side(shards: int) -> Callable[[], float]:
    folder = prepared(f"sidecars-{shards}", partial(write, shards=shards))
    loader, texts = Loader(ManifestDataset(folder / "all"), BATCH, shuffle=True), set()
    for batch in loader:
        require(batch.keys() >= _SIDECARS.keys(), "the sidecars' columns come")
        texts.update(batch["text"])
    require(len(texts) == ROWS, "every row comes once")
    return drain(loader, 1000, BATCH)


def main() -> None:
    rates = race({"shardcat": side(MANY), f"{FEW} shards": side(FEW)})
    compare(f"{MANY:,} shards with four sidecars", rates, f"{FEW} shards", 0.33)


if __name__ == "__main__":
    main()
