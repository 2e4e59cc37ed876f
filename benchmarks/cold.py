"""Reads with no page cached."""

import gc
from functools import partial
from itertools import islice

import torch
from torch.utils.data import DataLoader

from benchmarks.corpora import tile_corpus, token_corpus
from benchmarks.harness import (
    all_rows,
    both_ways,
    compare,
    drain,
    drop_pages,
    on_cores,
    race,
)
from benchmarks.tiles import shuffled_webdataset
from benchmarks.tokens import BareMap, joined_streams
from loaders import Blocks, Loader, ManifestDataset


def time_cold_tokens() -> None:
    corpus, joined = token_corpus(), joined_streams()
    manifest = all_rows("cold-tokens", corpus, window=2048)

    def ours() -> int:
        return 32 * sum(1 for _ in islice(Loader(ManifestDataset(manifest), 32, shuffle=True), 500))

    def reset() -> None:
        gc.collect()  # Pages that are still mapped cannot be dropped.
        drop_pages(corpus)
        drop_pages(joined.parent)

    sides = {"shardcat": ours, "a bare map": lambda: drain(BareMap(joined), 500, 32)()}
    with on_cores(1):
        rates = race(sides, 3, warm=False, reset=reset)
    compare("tokens from disk, one core", rates, "a bare map", None)


def time_cold_pages() -> None:
    corpus = tile_corpus()
    manifest, tars = (
        all_rows("cold-tiles", corpus / "shards"),
        sorted(map(str, corpus.rglob("*.tar"))),
    )

    def ours(shuffle: bool | Blocks) -> int:
        dataset = ManifestDataset(manifest, columns=["jpg"], images="tensor")
        return sum(len(b["jpg"]) for b in islice(Loader(dataset, 64, shuffle=shuffle), 100))

    def theirs(workers: int) -> int:
        web = shuffled_webdataset(tars)
        return sum(map(len, islice(DataLoader(web, 64, num_workers=workers), 100)))

    sides = {"shardcat": partial(ours, True), "blocks": partial(ours, Blocks(250, 8))}
    peers = both_ways("webdataset", lambda workers: partial(theirs, workers))
    rates = race({**sides, **peers}, 3, False, partial(drop_pages, corpus))
    compare("tiles from disk, global shuffle", rates, "webdataset", None)
    compare("tiles from disk, Blocks", rates, "webdataset", None, ours="blocks")


def main() -> None:
    torch.set_num_threads(1)
    time_cold_pages()
    time_cold_tokens()


if __name__ == "__main__":
    main()
