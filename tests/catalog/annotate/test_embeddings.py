"""`--clusters` and `--neighbors`."""

import numpy as np
import pytest

from catalog import ShardcatError
from catalog.annotate.annotators import neighbors
from loaders import ManifestDataset
from tests.support import column, write_parquet

pytest.importorskip("faiss")


def add(cat, name, vectors, first=0):
    rows = {"e": np.asarray(vectors, np.float32).tolist(), "n": range(first, first + len(vectors))}
    cat.build(write_parquet(f"{name}/{first:04}.parquet", rows).parent)


def blobs(count, seed):
    return np.eye(40)[np.arange(count) % 4] + np.random.default_rng(seed).normal(
        0, 0.05, (count, 40)
    )


def nearest(queries, among, k, itself=False):
    unit = [v / np.linalg.norm(v, axis=1, keepdims=True) for v in (queries, among)]
    cosines = unit[0] @ unit[1].T - 9 * np.eye(len(queries), len(among)) * itself
    return np.argsort(-cosines)[:, :k], -np.sort(-cosines)[:, :k]


def found(cat, name, among):
    ids = column(cat, f"SELECT sample_id FROM by_dataset.{among} ORDER BY n")
    lists = column(cat, f"SELECT e_neighbors FROM by_dataset.{name} ORDER BY n")
    return [each and [ids.index(one) for one in each] for each in lists]


def test_clusters_follow_the_data_and_new_shards_join_them(cat):
    add(cat, "web", blobs(200, 0))
    cat.annotate("web", clusters="e", k=4)
    before = column(cat, "SELECT e_cluster FROM samples ORDER BY n")
    add(cat, "web", [*blobs(8, 1), np.zeros(40)], 200)

    assert cat.annotate("web").annotated == 1
    assert column(cat, "SELECT e_cluster FROM samples ORDER BY n") == [*before, *before[:8], None]
    assert len(set(before)) == 4 and before == before[:4] * 50
    with pytest.raises(ShardcatError, match="only 208 rows"):
        cat.annotate("web", clusters="e", k=500)


def test_neighbors_are_exact_and_follow_new_shards(cat):
    vectors = np.random.default_rng(0).normal(size=(150, 40))
    add(cat, "web", vectors[:100])
    cat.annotate("web", neighbors="e", k=40)
    add(cat, "web", vectors[100:], 100)
    cat.annotate("web", workers=2)

    ids, cosines = nearest(vectors, vectors, 40, itself=True)
    assert found(cat, "web", "web") == ids.tolist()
    assert np.allclose(
        column(cat, "SELECT e_similarities FROM samples ORDER BY n"), cosines, atol=1e-5
    )
    assert cat.annotate("web").annotated == 0


def test_a_copy_is_a_neighbor_but_the_row_itself_is_not(cat):
    add(cat, "web", [[1, 0]] * 4 + [[0, 1]])
    cat.annotate("web", neighbors="e", k=2, where="n < 4")

    *lists, last = found(cat, "web", "web")
    assert last is None
    assert all(len(set(each) - {at, 4}) == 2 for at, each in enumerate(lists))


def test_neighbors_among_another_dataset_are_hard_negatives(cat, monkeypatch):
    monkeypatch.setattr(neighbors, "MOST_EXACT", 100)
    add(cat, "pages", pages := blobs(2000, 0))
    add(cat, "queries", queries := blobs(20, 1))
    cat.annotate("queries", neighbors="e", k=3, among="pages.e")
    sql = "SELECT sample_id, e_neighbors AS negatives FROM by_dataset.queries"

    rows = ManifestDataset(cat.manifest(sql, "m", ref="negatives"), columns=["negatives.n"])
    assert [[r["n"] for r in row["negatives"]] for row in rows] == nearest(queries, pages, 3)[
        0
    ].tolist()
    for among, message in (
        ("pages", "DATASET.COL"),
        ("page.e", "dataset 'page'"),
        ("pages.x", "'x'"),
    ):
        with pytest.raises(ShardcatError, match=message):
            cat.annotate("queries", neighbors="e", k=3, among=among)
