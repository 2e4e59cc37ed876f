"""Trimmed sub-batches of 32 from pre-batched .pt files, beside SCISOR's dataset class."""

from functools import partial

import torch
from torch.utils.data import DataLoader

from benchmarks.harness import (
    all_rows,
    baseline,
    both_ways,
    compare,
    drain,
    prepared,
    race,
    require,
)
from examples.synthetic import write_protein
from loaders import GroupBy, Loader, ManifestDataset, Shards, TrimPadding

COLUMNS = ["x", "t", "S", "x_t", "log_alignments"]


def main() -> None:
    torch.set_num_threads(1)
    script = baseline("SHARDCAT_BENCH_PROTEIN", "transformers")
    if script is None:
        return
    corpus = prepared("protein", partial(write_protein, shards=60, rows=512))
    loader = partial(
        Loader,
        ManifestDataset(all_rows("protein", corpus, columns=COLUMNS)),
        32,
        batching=GroupBy("shard", interleave=False),
        collate_fn=TrimPadding(1, {"x": [], "x_t": ["log_alignments"]}),
    )
    theirs = script.NestedProcessedBatchDataset(str(corpus), 32, shuffle=False)
    theirs.file_paths.sort()
    for step, batch in zip(range(40), loader(), strict=False):
        same = map(torch.equal, (batch[name] for name in COLUMNS), theirs[step])
        require(all(same), "both give the same tensors")
    rates = race(
        {
            "shardcat": drain(loader(shuffle=Shards()), 4800, 1),
            "no GroupBy": drain(loader(shuffle=Shards(), batching=None), 4800, 1),
            "two workers": drain(loader(shuffle=Shards(), num_workers=2), 4800, 1),
            **both_ways(
                "the script", lambda n: drain(DataLoader(theirs, None, num_workers=n), 480, 1)
            ),
        }
    )
    compare("protein, sub-batches", rates, "the script", 10)
    compare("protein, with no GroupBy", rates, "the script", 10, ours="no GroupBy")
    compare("protein, two workers", rates, "shardcat", 0.8, ours="two workers")


if __name__ == "__main__":
    main()
