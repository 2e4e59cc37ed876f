"""The Loader's basics: batches, the global shuffle, workers and the device."""

import pytest
import torch
from support import build_numbers, dataset_of, plain, write_arrow

from loaders import Loader, ShardcatError

ALL = list(range(50))


@pytest.fixture
def dataset(cat):
    build_numbers(cat, shards=5, rows=10)
    return dataset_of(cat)


def one_epoch(loader):
    return [n for batch in loader for n in batch["n"].tolist()]


def test_batches_follow_the_manifest_and_the_last_is_short_or_dropped(dataset):
    loader, dropping = Loader(dataset, 16), Loader(dataset, 16, drop_last=True)

    assert [len(batch["n"]) for batch in loader] == [16, 16, 16, 2]
    assert (len(loader), one_epoch(loader)) == (4, ALL)
    assert (len(dropping), one_epoch(dropping)) == (3, ALL[:48])


def test_batch_stacks_numbers_and_same_shaped_tensors_and_lists_the_rest(cat):
    data = {"n": [0, 1], "pair": [[1, 2], [3, 4]], "ragged": [[1], [2, 3]], "text": ["a", "b"]}
    write_arrow("data/s.arrow", data)
    cat.build("data")

    [batch] = Loader(dataset_of(cat), 2)

    assert {name: plain(batch[name]) for name in data} == data
    assert [type(batch[name]) for name in data] == [torch.Tensor, torch.Tensor, list, list]


def test_shuffle_gives_each_row_once_and_mixes_shards(dataset):
    batches = list(Loader(dataset, 16, shuffle=True))
    order = one_epoch(batches)

    assert sorted(order) == ALL
    assert len({n // 10 for n in order[:16]}) > 2
    assert [text for batch in batches for text in batch["text"]] == [f"row {n}" for n in order]


def test_shuffle_repeats_by_seed_and_differs_by_epoch(dataset):
    def shuffled(seed):
        return Loader(dataset, 16, shuffle=True, seed=seed)

    loader, jumped = shuffled(1), shuffled(1)
    first, second = one_epoch(loader), one_epoch(loader)
    jumped.set_epoch(1)

    assert one_epoch(shuffled(1)) == first != second
    assert one_epoch(jumped) == second
    assert one_epoch(shuffled(2)) not in (first, second)


def test_workers_give_the_same_batches(dataset):
    alone, helped = (Loader(dataset, 8, shuffle=True, num_workers=count) for count in (0, 2))
    for _epoch in range(2):
        assert plain(list(helped)) == plain(list(alone))


def test_collate_fn_gets_the_transformed_rows(cat):
    build_numbers(cat, shards=1, rows=3)
    dataset = dataset_of(cat, transform=lambda row: {"twice": 2 * row["n"]})

    collated = Loader(dataset, 2, collate_fn=lambda rows: [row["twice"] for row in rows])

    assert list(collated) == [[0, 2], [4]]
    assert [batch["twice"].tolist() for batch in Loader(dataset, 2)] == [[0, 2], [4]]


def test_tensors_move_to_the_device(dataset):
    [batch] = Loader(dataset, 50, device="meta")
    assert (batch["n"].device.type, batch["n"].shape) == ("meta", (50,))
    assert batch["text"][0] == "row 0"


def test_batch_size_is_checked_at_construction(dataset):
    with pytest.raises(ShardcatError, match="batch_size"):
        Loader(dataset, 0)
