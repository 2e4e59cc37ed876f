"""More shards than a process may have descriptors or maps."""

import resource
from pathlib import Path

import numpy as np
import pytest

from loaders.read import source
from tests.support import dataset_of, limited, write_arrow, write_jsonl, write_parquet, write_tar

WRITERS = (
    lambda n: write_arrow(f"data/s{n}.arrow", [{"cls": n}]),
    lambda n: write_jsonl(f"data/s{n}.jsonl", [{"cls": n}]),
    lambda n: write_parquet(f"data/s{n}.parquet", [{"cls": n}]),
    lambda n: write_tar(f"data/s{n}.tar", {"0.cls": str(n)}),
)


def write_shards(count):
    for n in range(count):
        WRITERS[n % len(WRITERS)](n)


@pytest.fixture
def few_descriptors():
    with limited(resource.RLIMIT_NOFILE, 256):
        yield


def test_2000_shards_with_256_descriptors(cat, few_descriptors):
    write_shards(2000)
    cat.build("data", workers=1)
    dataset, order = dataset_of(cat), np.random.default_rng(0).permutation(2000)

    kept = [dataset.__getitems__(batch.tolist()) for batch in order.reshape(-1, 500)]

    assert [row["cls"] for batch in kept for row in batch] == order.tolist()
    assert cat.verify(workers=1).ok


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="counts Linux's maps")
def test_maps_stay_under_their_bound(cat, monkeypatch, tmp_path):
    monkeypatch.setattr(source, "MOST_MAPS", 0)  # Each of the four formats still gets 64.
    write_shards(400)
    cat.build("data", workers=1)
    cat.annotate("data", function=lambda batch: batch["cls"], as_="copy", workers=1)
    dataset, order = dataset_of(cat), np.random.default_rng(0).permutation(400)

    for batch in (*np.split(order, 8), order):
        rows = dataset.__getitems__(batch.tolist())
        assert [row["cls"] for row in rows] == [row["copy"] for row in rows] == batch.tolist()
        maps = Path("/proc/self/maps").read_text()
        assert maps.count(f"{tmp_path}/") <= 4 * 64 + 1
