"""Arrays that lie beside the shards, row for row, become columns."""

import numpy as np
import pytest
import torch
from support import column, dataset_of, fetch, rows_of, run, write_jsonl, write_npy

from catalog import ShardcatError


@pytest.fixture(autouse=True)
def documents(isolated):
    write_jsonl("docs/s1.jsonl.zst", [{"n": 0}, {"n": 1}])
    write_jsonl("docs/s10.jsonl.zst", [{"n": 2}])


def test_sidecars_pair_by_stem_and_reach_sql_and_rows(cat):
    write_npy("counts/s1.npy", [10, 20])
    write_npy("counts/s10.npy", [30])
    write_npy("counts/no-such-shard.npy", [99])
    write_npy("scores/s1__edu.npy", [0.5, 0.25], np.float32)
    write_npy("scores/s10__edu.npy", [0.75], np.float32)

    run("build", "docs", "--sidecar", "tokens=counts", "--sidecar", "edu=scores/*.npy").ok()

    expected = [(0, 10, 0.5), (1, 20, 0.25), (2, 30, 0.75)]
    assert fetch(cat, "SELECT n, tokens, edu FROM samples ORDER BY n") == expected
    assert [(row["n"], row["tokens"], row["edu"]) for row in rows_of(cat)] == expected
    assert column(cat, "SELECT tokens FROM datasets") == [60]


def test_wide_sidecar_stays_on_disk_and_comes_as_a_tensor(cat):
    vectors = np.random.default_rng(0).random((3, 64)).astype(np.float16)
    write_npy("vectors/s1.npy", vectors[:2])
    write_npy("vectors/s10.npy", vectors[2:])
    cat.build("docs", sidecar={"vector": "vectors"})

    dataset = dataset_of(cat, columns=["vector"])

    assert "vector" not in cat.query("FROM samples").column_names
    for at in (2, 0, 1):
        torch.testing.assert_close(dataset[at]["vector"], torch.from_numpy(vectors[at]))


def test_sidecar_of_another_length_is_refused(cat):
    write_npy("counts/s1.npy", [10, 20, 30])
    write_npy("counts/s10.npy", [30])
    with pytest.raises(ShardcatError, match=r"s1\.npy has 3 rows but .*s1\.jsonl\.zst has 2"):
        cat.build("docs", sidecar={"tokens": "counts"})


def test_shard_without_its_sidecar_is_refused(cat):
    write_npy("counts/s1.npy", [10, 20])
    with pytest.raises(ShardcatError, match=r"s10\.jsonl\.zst has no 'tokens' sidecar"):
        cat.build("docs", sidecar={"tokens": "counts"})
