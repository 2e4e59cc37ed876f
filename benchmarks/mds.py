"""Shuffled batches from MDS shards of texts and of token windows, beside StreamingDataset."""

import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from torch.utils.data import DataLoader

from benchmarks.corpora import text_corpus, token_corpus
from benchmarks.harness import all_rows, both_ways, compare, drain, prepared, race, require
from benchmarks.mds_peer import MDSWriter, StreamingDataset
from loaders import Loader, ManifestDataset


def write_texts(folder: Path) -> None:
    columns = {"id": "int", "text": "str", "score": "float64"}
    with MDSWriter(out=str(folder), columns=columns) as writer:
        for path in sorted(text_corpus().glob("*.parquet")):
            for row in pq.read_table(path).to_pylist():
                writer.write(row)


def write_windows(folder: Path) -> None:
    """As LLM Foundry stores them."""
    with MDSWriter(out=str(folder), columns={"tokens": "ndarray:int32"}) as writer:
        for path in sorted(token_corpus().glob("*.npy")):
            for window in np.load(path).astype(np.int32).reshape(-1, 2048):
                writer.write({"tokens": window})


def measure(name: str, corpus: Path, column: str, size: int, steps: int) -> None:
    ours = ManifestDataset(all_rows(name, corpus))
    plain = StreamingDataset(local=str(corpus), batch_size=size)
    batch = next(iter(Loader(ours, size, shuffle=True)))
    ids = batch["sample_id"].numpy()
    firsts = np.cumsum([0, *plain.samples_per_shard])
    pairs = zip(firsts[(ids >> 32) - 1] + (ids & 0xFFFFFFFF), batch[column], strict=True)
    require(
        all(np.array_equal(value, plain[at][column]) for at, value in pairs),
        "the rows are those of the ids",
    )

    def streamed(workers: int) -> Callable[[], float]:
        dataset = StreamingDataset(local=str(corpus), shuffle=True, batch_size=size)
        return drain(DataLoader(dataset, size, num_workers=workers), steps // 10, size)

    shuffled = drain(Loader(ours, size, shuffle=True), steps, size)
    rates = race({"shardcat": shuffled, **both_ways("StreamingDataset", streamed)})
    compare(f"MDS {column}", rates, "StreamingDataset", 2)


def main() -> None:
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    measure("mds_text", prepared("text-mds", write_texts), "text", 256, 1500)
    measure("mds_tokens", prepared("tokens-mds", write_windows), "tokens", 32, 5000)


if __name__ == "__main__":
    main()
