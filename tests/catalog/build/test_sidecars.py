"""Arrays that lie beside the shards, row for row, become columns."""

import numpy as np
import pytest
import torch

from catalog import ShardcatError
from loaders import Loader
from tests.support import (
    column,
    dataset_of,
    fetch,
    rows_of,
    run,
    write_bytes,
    write_jsonl,
    write_npy,
    write_parquet,
)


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


def test_sidecars_may_be_matrices_jsonl_or_parquet_and_shards_empty(cat):
    write_jsonl("docs/s2.jsonl.zst", [])
    logits = np.arange(6, dtype=np.float32).reshape(3, 2)
    for stem, rows in (("s1", [0, 1]), ("s2", []), ("s10", [2])):
        write_npy(f"logits/{stem}.npy", np.asfortranarray(logits[rows]))
        write_jsonl(f"tags/{stem}.jsonl", [{"lang": f"l{n}", "p": n / 4} for n in rows])
        write_parquet(f"scores/{stem}.parquet", {"value": np.array(rows, np.int32)})

    cat.build("docs", sidecar={"logits": "logits", "tag": "tags", "score": "scores"})

    expected = [(n, f"l{n}", n / 4, n) for n in range(3)]
    names = ["n", "tag_lang", "tag_p", "score"]
    assert fetch(cat, f"SELECT {', '.join(names)} FROM samples ORDER BY dataset_row") == expected
    assert [tuple(row[name] for name in names) for row in rows_of(cat)] == expected
    [batch] = Loader(dataset_of(cat), 3)
    torch.testing.assert_close(batch["logits"], torch.from_numpy(logits))


def test_shard_with_two_sidecars_of_one_name_is_refused(cat):
    for name, values in (("s1__a", [1, 2]), ("s1__b", [3, 4]), ("s10__a", [5])):
        write_npy(f"counts/{name}.npy", values)
    with pytest.raises(ShardcatError, match=r"has 2 'tokens' sidecars: .*s1__a\.npy, .*s1__b\.npy"):
        cat.build("docs", sidecar={"tokens": "counts"})


def test_sidecars_only_checks_each_shard_when_it_is_first_read(cat):
    write_bytes("docs/s20.jsonl.zst", b"no JSON")
    for stem, counts in (("s1", [10, 20]), ("s10", [30, 40]), ("s20", [50])):
        write_npy(f"counts/{stem}.npy", counts)

    report = cat.build("docs", sidecar={"tokens": "counts"}, sidecars_only=True)

    assert (report.rows, report.tokens) == (5, 150)
    dataset = dataset_of(cat)
    assert (dataset[1]["n"], dataset[1]["tokens"]) == (1, 20)
    with pytest.raises(ShardcatError, match=r"s10\.jsonl\.zst has 1 rows but .*s10\.npy has 2"):
        dataset[2]
    with pytest.raises(ShardcatError, match=r"s20\.jsonl\.zst row 0"):
        dataset[4]
