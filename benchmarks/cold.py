"""Starting from nothing: raw Parquet to the first shuffled batch, and reads with no page cached."""

import os
from functools import partial
from itertools import islice
from pathlib import Path

import datasets
import litdata
import torch
from torch.utils.data import DataLoader

from benchmarks import litdata_peer
from benchmarks.corpora import text_corpus, tile_corpus
from benchmarks.harness import all_rows, compare, drop_pages, race, scratch
from benchmarks.tiles import shuffled_webdataset
from loaders import Blocks, Loader, ManifestDataset


def ours_from_raw(corpus: Path) -> int:
    os.environ["SHARDCAT_CACHE"] = str(scratch("cold-cache"))
    batch = next(iter(Loader(ManifestDataset(all_rows("cold", corpus)), 256, shuffle=True)))
    return len(batch["text"]) // 256


def datasets_from_raw(corpus: Path) -> int:
    files = sorted(map(str, corpus.glob("*.parquet")))
    peer = datasets.Dataset.from_parquet(files, cache_dir=str(scratch("cold-huggingface")))
    return len(next(iter(DataLoader(peer, 256, shuffle=True)))["text"]) // 256


def litdata_from_raw(corpus: Path) -> int:
    litdata_peer.convert("text", corpus, target := scratch("cold-litdata"))
    peer = litdata.StreamingDataset(str(target), shuffle=True)
    return len(next(iter(litdata.StreamingDataLoader(peer, batch_size=256)))["text"]) // 256


def time_first_batch() -> None:
    corpus = text_corpus()
    datasets.disable_progress_bars()
    sides = {"shardcat": ours_from_raw, "datasets": datasets_from_raw, "LitData": litdata_from_raw}
    rates = race({name: partial(side, corpus) for name, side in sides.items()}, 3, warm=False)
    for peer in ("datasets", "LitData"):
        compare("raw Parquet to the first batch", rates, peer, 1)
    for name in ("cache", "huggingface", "litdata"):
        scratch(f"cold-{name}")


def time_cold_pages() -> None:
    corpus = tile_corpus()
    manifest, tars = (
        all_rows("cold-tiles", corpus / "shards"),
        sorted(map(str, corpus.rglob("*.tar"))),
    )

    def ours(shuffle: bool | Blocks) -> int:
        drop_pages(corpus)
        dataset = ManifestDataset(manifest, columns=["jpg"], images="tensor")
        return sum(len(b["jpg"]) for b in islice(Loader(dataset, 64, shuffle=shuffle), 100))

    def theirs() -> int:
        drop_pages(corpus)
        web = shuffled_webdataset(tars)
        return sum(map(len, islice(DataLoader(web, 64), 100)))

    sides = {"shardcat": partial(ours, True), "blocks": partial(ours, Blocks(250, 8))}
    rates = race({**sides, "webdataset": theirs}, 3, warm=False)
    compare("tiles from disk, global shuffle", rates, "webdataset", None)
    compare("tiles from disk, Blocks", rates, "webdataset", None, ours="blocks")


def main() -> None:
    torch.set_num_threads(1)
    time_cold_pages()
    time_first_batch()


if __name__ == "__main__":
    main()
