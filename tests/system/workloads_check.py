"""Call every workload on every rank at once. It imports nothing of the checkout.

    torchrun --standalone --nproc-per-node 2 workloads_check.py CORPORA

CORPORA has the folders that examples/synthetic.py writes, each with 4 shards of 8 rows.
"""

import os
import sys
import time
from itertools import islice
from pathlib import Path

from catalog.workloads import preference, protein, retrieval, tiles, web

RANK = int(os.environ["RANK"])


def score(items, **_):
    """It waits until both ranks are scoring."""
    Path(f"scoring-{RANK}").touch()
    deadline = time.monotonic() + 60
    while not Path(f"scoring-{1 - RANK}").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    return [[RANK, 0, [], 0, 0, []]] * len(items)


def main(home):
    pages, judged = home / "retrieval/pairs", home / "retrieval/hardneg"
    assert len(retrieval.build_train_dataset(pages)) == 32
    assert len(retrieval.build_hardneg_dataset(judged, pages)[0]["neg_target"]) == 2

    assert {
        item["ref_win_logp"] for item in preference.RLAIFVDataset(home / "pairs", score=score)
    } == {0, 1}
    sources = []
    for name in "captions", "vqa":
        preference.register_data_processor(name)(lambda *cells, intent: cells[-1])
        folder = home / "preference" / name
        files = sorted(path.name for path in folder.glob("*.tsv"))
        sources.append(preference.SingleDataSourceDataset(name, folder, files))
    mixed = preference.MultiDataSourceDataset(sources, [2, 1])
    assert [mixed[at] for at in range(3)] == ["captions/0.jpg", "captions/1.jpg", "vqa/0.jpg"]

    for make, folder, steps in (
        (protein.get_processed_dataloader, "protein/000", 2),
        (protein.get_processed_test_dataloader, "protein/001", 1),
        (protein.get_nested_processed_dataloader, "protein", 4),
    ):
        assert [(len(batch), len(batch[0])) for batch in make(home / folder, 4)] == [(5, 4)] * steps

    for make, spec in (
        (tiles.make_openpath_loader, f"openpath:glob={home}/tiles/shards/*/*.tar"),
        (tiles.make_openpath_parquet_loader, f"parquet:glob={home}/slides/*.parquet"),
    ):
        batches = islice(make(spec, 4, 1, lambda image: image.mode, list), 9)
        assert [item[0] for batch in batches for item in batch] == [("RGB", None)] * 36

    flags = "--num_tokens 5000 --held_out_shards 1 -w 1 --annotations_dir scores"
    assert len(list(web.main([str(home / "web"), "selected", *flags.split()]).glob("*/CC*"))) == 6
    print(f"rank {RANK} is right")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
