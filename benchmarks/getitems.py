"""Shuffled `__getitems__` of 256 rows from 1M one-KB texts, beside Hugging Face datasets."""

from functools import partial
from typing import Any

import datasets
import numpy as np

import loaders
from benchmarks.corpora import text_corpus
from benchmarks.harness import HOME, all_rows, compare, on_cores, race, require


def main() -> None:
    corpus = text_corpus()
    ours = loaders.ManifestDataset(all_rows("getitems", corpus))
    datasets.disable_progress_bars()
    files = sorted(map(str, corpus.glob("*.parquet")))
    peer = datasets.Dataset.from_parquet(files, cache_dir=str(HOME / "huggingface"))

    batches = np.random.default_rng(0).permutation(len(ours))[: 256 * 400].reshape(-1, 256).tolist()
    for batch in batches[:20]:
        rows = [
            {k: v for k, v in row.items() if k != "sample_id"} for row in ours.__getitems__(batch)
        ]
        require(rows == peer.__getitems__(batch), "both give the same rows")

    def read(dataset: Any) -> int:
        return sum(len(dataset.__getitems__(batch)) for batch in batches)

    with on_cores(1):
        rates = race({"shardcat": partial(read, ours), "datasets": partial(read, peer)})
    compare("text, __getitems__, one core", rates, "datasets", 4)


if __name__ == "__main__":
    main()
