"""Shuffled batches of 32 windows of 2,048 tokens, beside LitData and a bare memory map."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import litdata
import numpy as np
import torch

from benchmarks import litdata_peer
from benchmarks.corpora import token_corpus
from benchmarks.harness import (
    all_rows,
    both_ways,
    compare,
    drain,
    on_cores,
    prepared,
    race,
    require,
)
from loaders import Loader, ManifestDataset


def join_streams(corpus: Path, folder: Path) -> None:
    folder.mkdir()
    streams = [np.load(path) for path in sorted(corpus.glob("*.npy"))]
    np.save(folder / "all.npy", np.concatenate(streams).reshape(-1, 2048))


def joined_streams() -> Path:
    return prepared("tokens-joined", partial(join_streams, token_corpus())) / "all.npy"


class BareMap:
    """The floor: one file, one fancy index and one cast for each batch."""

    def __init__(self, path: Path) -> None:
        self.windows = np.asarray(np.load(path, mmap_mode="r"))

    def __iter__(self) -> Iterator[torch.Tensor]:
        for rows in np.random.default_rng().permutation(len(self.windows)).reshape(-1, 32):
            yield torch.from_numpy(self.windows[rows].astype(np.int64))


def main() -> None:
    corpus = token_corpus()
    floor = BareMap(joined_streams())
    converted = prepared("tokens-litdata", partial(litdata_peer.convert, "tokens", corpus))
    ours = ManifestDataset(all_rows("tokens", corpus, window=2048))

    batch = next(iter(Loader(ours, 32, shuffle=True)))
    ids = batch["sample_id"].numpy()
    expected = floor.windows[((ids >> 32) - 1) * 8000 + (ids & 0xFFFFFFFF)]
    require(np.array_equal(batch["tokens"], expected), "the windows are those of the ids")

    def streamed(workers: int) -> Callable[[], float]:
        windows = litdata.TokensLoader(block_size=2048)
        return drain(litdata_peer.loader(converted, 32, workers, item_loader=windows), 1000, 32)

    def shuffled(workers: int) -> Callable[[], float]:
        return drain(Loader(ours, 32, shuffle=True, num_workers=workers), 5000, 32)

    rates = race(
        {"shardcat": shuffled(0), "two workers": shuffled(2), **both_ways("LitData", streamed)}
    )
    compare("tokens", rates, "LitData", 4)
    compare("tokens, two workers", rates, "shardcat", 0.8, ours="two workers")
    with on_cores(1):
        rates = race({"shardcat": shuffled(0), "a bare map": drain(floor, 5000, 32)})
    compare("tokens, one core", rates, "a bare map", 0.7)


if __name__ == "__main__":
    main()
