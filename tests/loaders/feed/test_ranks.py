"""How ranks learn their place and share each global batch."""

import pytest

from loaders import Loader, ShardcatError
from tests.support import dataset_of
from tests.support.loading import job, joined, shared, values


@pytest.mark.parametrize(("rows", "ranks"), [(1, 2), (108, 2), (13, 3), (14, 4), (17, 6)])
def test_ranks_get_equal_counts_and_each_row_once(rows, ranks):
    dataset = shared(f"SELECT sample_id FROM samples WHERE n < {rows}")
    steps = list(zip(*job(dataset, 12, ranks, shuffle=True), strict=True))

    assert [joined(parts) for parts in steps] == [
        batch["n"].tolist() for batch in Loader(dataset, 12, shuffle=True)
    ]
    sizes = [len(part["n"]) for part in steps[-1]]
    assert min(sizes) >= max(1, max(sizes) - 1)
    assert {"is_padding" in part for parts in steps for part in parts} == {0 < rows % 12 < ranks}


def test_ranks_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ShardcatError, match="no rank is known"):
        Loader(shared(), 2)
    monkeypatch.setenv("RANK", "1")
    assert values(Loader(shared(), 2))[:4] == [2, 3, 6, 7]
    assert values(Loader(shared(), 2, world_size=1))[:4] == [0, 1, 2, 3]


def test_a_loader_waits_for_its_rank_but_gives_no_batch_without_one(cat, numbers, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    loader = Loader(dataset_of(cat), 2)

    with pytest.raises(ShardcatError, match="no rank is known"):
        next(iter(loader))
