"""Shuffled batches of 256 from 1M one-KB texts, beside Hugging Face datasets and LitData."""

from functools import partial

import datasets
from torch.utils.data import DataLoader

from benchmarks import litdata_peer
from benchmarks.corpora import text_corpus
from benchmarks.harness import HOME, all_rows, both_ways, compare, drain, prepared, race, require
from examples.synthetic import write_text
from loaders import Loader, ManifestDataset


def main() -> None:
    corpus = text_corpus()
    tenth = prepared("text-tenth", partial(write_text, shards=20, rows=5000))
    converted = prepared("text-litdata", partial(litdata_peer.convert, "text", corpus))
    ours, fewer = (
        ManifestDataset(all_rows("text", corpus)),
        ManifestDataset(all_rows("tenth", tenth)),
    )
    datasets.disable_progress_bars()
    files = sorted(map(str, corpus.glob("*.parquet")))
    peer = datasets.Dataset.from_parquet(files, cache_dir=str(HOME / "huggingface"))

    batch = next(iter(Loader(ours, 256, shuffle=True)))
    require(batch["text"] == peer[batch["id"].tolist()]["text"], "the texts are those of the ids")
    require(len((batch["id"] // 5000).unique()) > 100, "a batch draws on most shards")

    rates = race(
        {
            "shardcat": drain(Loader(ours, 256, shuffle=True), 4000, 256),
            "two workers": drain(Loader(ours, 256, shuffle=True, num_workers=2), 4000, 256),
            "a tenth of the rows and shards": drain(Loader(fewer, 256, shuffle=True), 4000, 256),
            **both_ways(
                "datasets",
                lambda n: drain(DataLoader(peer, 256, shuffle=True, num_workers=n), 400, 256),
            ),
            **both_ways(
                "LitData", lambda n: drain(litdata_peer.loader(converted, 256, n), 400, 256)
            ),
        }
    )
    compare("text", rates, "datasets", 12)
    compare("text", rates, "LitData", 2)
    compare("text, two workers", rates, "shardcat", 0.8, ours="two workers")
    compare("text", rates, "a tenth of the rows and shards", 0.67)


if __name__ == "__main__":
    main()
