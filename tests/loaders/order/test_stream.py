"""`shuffle=Stream`: which pieces each batch, lane and rank touches."""

from collections import OrderedDict
from itertools import islice

import numpy as np
import pytest

from loaders import (
    BatchSampler,
    ByLength,
    GroupBy,
    Loader,
    Pack,
    ShardcatError,
    Stream,
)
from loaders.order.shuffles import sorting
from tests.support.loading import ids_of, job, joined, shared, staged, values

SIZES = tuple(np.random.default_rng(0).integers(40, 90, 200).tolist())
HOMES = np.repeat(np.arange(200), SIZES)
ORDERS = {"in order": "n", "scrambled": "hash(n)"}


def many(columns="", order="n"):
    return shared(f"SELECT sample_id, n {columns} FROM samples ORDER BY {order}", SIZES)


def column(dataset, name="n"):
    return np.array(values(Loader(dataset, len(dataset)), name))


def shards_by_step(dataset, batch_size, **options):
    homes = HOMES[column(dataset)]
    return [set(homes[batch].tolist()) for batch in BatchSampler(dataset, batch_size, **options)]


def most_open(steps):
    """The most pieces that are between their first use and their last at any step."""
    begun, ended = {}, {}
    for number, step in enumerate(steps):
        for piece in step:
            begun.setdefault(piece, number)
            ended[piece] = number
    return max(sum(begun[p] <= at <= ended[p] for p in begun) for at in set(begun.values()))


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize(
    ("window", "lanes", "width"), [(16, 1, 32), (4, 8, 7), (1, 2, 5), (5, 3, 150)]
)
def test_lane_has_one_window_of_pieces_open_at_a_time(order, window, lanes, width):
    dataset, seen = many(order=order), []
    for rank in range(lanes):
        options = {"shuffle": Stream(window, lanes), "rank": rank, "world_size": lanes}
        steps = shards_by_step(dataset, width, **options)
        assert most_open(steps) <= window + 1
        assert np.mean([len(step) for step in steps]) > 0.5 * min(window, width)
        seen.append(set().union(*steps))
    assert sum(map(len, seen)) <= 200 + lanes - 1


def test_windows_keep_to_batches_in_every_stage():
    dataset = many(", (n > 3001)::INT + (n > 3100)::INT + (n > 9002)::INT AS stage")
    stages, homes = column(dataset, "stage"), HOMES[column(dataset)]
    for rank in range(4):
        batches = list(BatchSampler(dataset, 9, shuffle=Stream(3, 4), rank=rank, world_size=4))
        for stage in range(4):
            steps = [{homes[at] for at in batch if stages[at] == stage} for batch in batches]
            assert most_open(steps) <= 4


def test_cache_of_a_tenth_decodes_little_more_than_once_even_with_no_plan():
    homes, kept, decoded = HOMES[column(many())], OrderedDict(), 0
    for batch in BatchSampler(many(), 64, shuffle=Stream()):
        for piece in homes[batch].tolist():
            decoded += 0 if kept.pop(piece, False) else SIZES[piece]
            kept[piece] = True
            while sum(SIZES[at] for at in kept) > sum(SIZES) / 10:
                kept.popitem(last=False)
    assert decoded <= 1.2 * sum(SIZES)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("ranks", "batch_size"), [(8, 16), (8, 1), (2, 28), (16, 5)])
def test_machine_touches_only_its_share_of_the_pieces(ranks, batch_size, drop_last):
    for rank in (0, ranks // 2, ranks - 1):
        options = {"shuffle": Stream(lanes=8), "rank": rank, "world_size": ranks}
        steps = shards_by_step(many(), batch_size, drop_last=drop_last, **options)
        assert len(set().union(*steps)) <= 1.25 * 200 / min(ranks, 8)


@pytest.mark.parametrize(
    ("columns", "options", "strata"),
    [
        (", if(n < 4000, 'a', 'b') AS component", {}, 2),
        (", n // 5000 AS kind", {"batching": GroupBy("kind")}, 3),
    ],
    ids=["mixed", "grouped"],
)
def test_ranks_keep_to_their_lanes_in_a_mix_and_in_groups(columns, options, strata):
    dataset = many(columns, "hash(n)")
    touched = 0
    for rank in range(4):
        shuffled = {"shuffle": Stream(4, 4), "rank": rank, "world_size": 4}
        touched += len(set().union(*shards_by_step(dataset, 8, **shuffled, **options)))
    # A piece may lie in two strata, be split between lanes, or pad a group's last batch.
    assert touched <= 200 + strata * (1 + 3 + 3)


@pytest.mark.parametrize("seed", range(12))
def test_every_position_comes_once_and_keeps_its_stratum(seed, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(sorting, "_CHUNK_BITS", 3)
    window, lanes, width = random.integers(1, 6, 3).tolist()
    columns = ["", ", n // 17 AS stage", ", n % 3 AS component", ", n // 2 AS stage"][seed % 4]
    order = ["n", "n DESC", "hash(n)"][seed % 3]
    dataset = shared(f"SELECT sample_id {columns} FROM samples ORDER BY {order}", (9, 1, 30, 7, 12))
    sampler = BatchSampler(dataset, lanes * width, shuffle=Stream(window, lanes), seed=seed)

    first, second = ([at for batch in sampler for at in batch] for _epoch in range(2))

    assert sorted(first) == sorted(second) == list(range(59))
    assert first != second
    if columns:
        labels = column(dataset, columns.split()[-1])
        assert (labels[first] == labels).all()


@pytest.mark.parametrize("batching", [None, GroupBy("kind"), ByLength(2)], ids=repr)
def test_run_resumes_on_any_world_size(batching):
    options = {"shuffle": Stream(2, lanes=4), "batching": batching, "seed": 3}
    whole = [values([batch]) for batch in Loader(staged(), 12, **options)]
    assert sorted(n for batch in whole for n in batch) == list(range(43))
    stopped = job(staged(), 12, 4, **options)[1]
    list(islice(stopped, 2))
    for ranks in (1, 3, 12):
        loaders = job(staged(), 12, ranks, **options)
        for loader in loaders:
            loader.load_state_dict(stopped.state_dict())
        assert [joined(parts) for parts in zip(*loaders, strict=True)] == whole[2:]


def test_packing_gives_every_token_once():
    loader = Loader(staged(), 4, shuffle=Stream(2, 2), batching=Pack("ids", 5))
    tokens = [token for row in values(loader, "ids") for token in row if token]
    assert sorted(tokens) == [token for n in range(43) for token in ids_of(n)] != tokens


def test_lanes_must_divide_the_global_batch_once_the_ranks_are_known(monkeypatch):
    early = Loader(shared(), 3, shuffle=Stream(lanes=2))
    with pytest.raises(ShardcatError, match=r"lanes is 2.*global batch of 3"):
        list(Loader(shared(), 3, shuffle=Stream(lanes=2)))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert values(early) == values(Loader(shared(), 3, shuffle=Stream(lanes=2)))


@pytest.mark.parametrize("fields", [{"window": 0}, {"lanes": 0}, {"lanes": 1.5}])
def test_bad_fields_are_refused(fields):
    with pytest.raises(ShardcatError, match=f"Stream's {next(iter(fields))} is"):
        Stream(**fields)
