"""The Loader's basics: batches, the global shuffle, statistics and options."""

from itertools import islice

import pytest
import torch

from loaders import BatchSampler, Blocks, GroupBy, Loader, Pack, ShardcatError, SubBatches
from tests.support import build_numbers, dataset_of, plain, write_arrow, write_parquet
from tests.support.loading import shared, values

ALL = list(range(50))


@pytest.fixture
def dataset(cat):
    build_numbers(cat, shards=5, rows=10)
    return dataset_of(cat)


def test_batches_follow_the_manifest_and_the_last_is_short_or_dropped(dataset):
    loader, dropping = Loader(dataset, 16), Loader(dataset, 16, drop_last=True)

    assert [len(batch["n"]) for batch in loader] == [16, 16, 16, 2]
    assert (len(loader), values(loader)) == (4, ALL)
    assert (len(dropping), values(dropping)) == (3, ALL[:48])


def test_batch_stacks_numbers_and_same_shaped_tensors_and_lists_the_rest(cat):
    data = {"n": [0, 1], "pair": [[1, 2], [3, 4]], "ragged": [[1], [2, 3]], "text": ["a", "b"]}
    write_arrow("data/s.arrow", data)
    cat.build("data")

    [batch] = Loader(dataset_of(cat), 2)

    assert {name: plain(batch[name]) for name in data} == data
    assert [type(batch[name]) for name in data] == [torch.Tensor, torch.Tensor, list, list]


def test_shuffle_gives_each_row_once_and_mixes_shards(dataset):
    batches = list(Loader(dataset, 16, shuffle=True))
    order = values(batches)

    assert sorted(order) == ALL
    assert len({n // 10 for n in order[:16]}) > 2
    assert [text for batch in batches for text in batch["text"]] == [f"row {n}" for n in order]


def test_shuffle_repeats_by_seed_and_differs_by_epoch(dataset):
    def shuffled(seed):
        return Loader(dataset, 16, shuffle=True, seed=seed)

    loader, jumped = shuffled(1), shuffled(1)
    first, second = values(loader), values(loader)
    jumped.set_epoch(1)

    assert values(shuffled(1)) == first != second
    assert values(jumped) == second
    assert values(shuffled(2)) not in (first, second)


def test_collate_fn_gets_the_transformed_rows(cat):
    build_numbers(cat, shards=1, rows=3)
    dataset = dataset_of(cat, transform=lambda row: {"twice": 2 * row["n"]})

    collated = Loader(dataset, 2, collate_fn=lambda rows: [row["twice"] for row in rows])

    assert list(collated) == [[0, 2], [4]]
    assert [batch["twice"].tolist() for batch in Loader(dataset, 2)] == [[0, 2], [4]]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "collate_fn": len}])
def test_stats_count_rows_waiting_and_the_cache(cat, options):
    for shard in range(2):
        write_parquet(f"data/s{shard}.parquet", {"n": range(5)})
    cat.build("data")

    for hits in (0, 2):
        loader = Loader(dataset_of(cat), 4, **options)
        assert not any(loader.stats().values())
        list(loader)
        stats = loader.stats()
        assert stats.pop("rows_per_second") > 0
        assert 0 < stats.pop("wait_share") <= 1
        cache = {"cache_hits": hits, "cache_misses": 2 - hits}
        assert stats == {"rows": 10, "batches": 3, "replaced_rows": 0} | cache


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda data: Loader(data, 0), "batch_size"),
        (lambda data: Loader(data, 2, shuffle="yes"), "shuffle is 'yes'"),
        (lambda data: Loader(data, 2, batching=GroupBy), "batching is"),
        (lambda data: Loader(data, 2, rank=2, world_size=2), "rank is 2"),
        (lambda data: Loader(data, 200, drop_last=True), "108 rows, too few"),
        (lambda data: Loader(data, 2, batching=GroupBy("home")), "--carry home"),
        (lambda data: Loader(data, 2, error_log="absent/bad.jsonl"), "error_log is"),
        (lambda data: Loader(data, 2, max_error_rate="1%"), "max_error_rate is"),
        (lambda data: BatchSampler(data, 2, batching=Pack("ids", 4)), "Use loaders.Loader"),
        (lambda data: Blocks(0), "rows is 0"),
        (lambda data: Pack("ids", 4, None), "pad_id is None"),
    ],
)
def test_options_are_checked_at_construction(make, message):
    with pytest.raises(ShardcatError, match=message):
        make(shared())


def test_column_of_objects_is_a_list_with_or_without_a_transform(cat):
    write_arrow("data/s.arrow", {"about": [{"n": 0}, {"n": 1}]})
    cat.build("data")
    for transform in (None, dict):
        [batch] = Loader(dataset_of(cat, transform=transform), 2)
        assert batch["about"] == [{"n": 0}, {"n": 1}]


def test_transform_that_returns_nothing_is_refused(cat, numbers):
    with pytest.raises(ShardcatError, match="returned None"):
        next(iter(Loader(dataset_of(cat, transform=lambda row: row.clear()), 2)))


@pytest.mark.parametrize("workers", [0, 1])
def test_endless_and_prefetch_leave_the_batches_as_they_are(cat, numbers, workers):
    for dataset in dataset_of(cat), dataset_of(cat, transform=dict):
        loader = Loader(dataset, 5, endless=True, prefetch=3, pin_memory=True, num_workers=workers)
        assert [len(batch["n"]) for batch in islice(loader, 7)] == [5, 5, 2, 5, 5, 2, 5]


def test_sub_batches_never_span_groups_and_a_rank_joins_its_own(cat, numbers):
    dataset = dataset_of(cat, "SELECT sample_id, n // 5 AS five FROM samples")
    ranks = (
        Loader(dataset, 2, batching=SubBatches(3, "five"), rank=r, world_size=2) for r in (0, 1)
    )
    assert [[batch["n"].tolist() for batch in rank] for rank in ranks] == [
        [[0, 1, 2, 3, 4], [10, 11]],
        [[5, 6, 7, 8, 9], [10, 11]],
    ]
