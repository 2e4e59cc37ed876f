"""What each shuffle moves, what it leaves in place, and how random it is."""

from collections import Counter
from itertools import groupby

import numpy as np
import pytest

from loaders import (
    BatchSampler,
    Blocks,
    ByLength,
    GroupBy,
    Loader,
    ManifestDataset,
    Shards,
)
from loaders.order.permutation import permute, subkeys
from tests.support import chi_squared
from tests.support.loading import (
    SHUFFLES,
    STAGED_SHARDS,
    UNEVEN_SHARDS,
    corpus,
    manifest,
    shared,
    staged,
    values,
)


def order(dataset, batch_size=8, **options):
    return [at for batch in BatchSampler(dataset, batch_size, **options) for at in batch]


def permutations(size, count):
    keys = np.repeat(subkeys(1, np.arange(count)), size)
    return permute(np.tile(np.arange(size), count), size, keys).reshape(count, size)


def unevenness(outcomes, kinds, free=None):
    """Chi-squared against equally likely outcomes, in standard deviations.

    `free` is the degrees of freedom, which are fewer in a table whose margins are fixed.
    """
    free = free or kinds - 1
    counts = np.bincount(outcomes.reshape(-1), minlength=kinds)
    return (chi_squared(counts) - free) / (2 * free) ** 0.5


@pytest.mark.parametrize("size", [1, 2, 3, 31, 32, 33, 64, 65, 1000, 4097])
def test_permutation_is_one(size):
    assert (np.sort(permutations(size, 5)) == np.arange(size)).all()


@pytest.mark.parametrize(("size", "orders"), [(2, 2), (3, 6), (4, 24), (5, 120)])
def test_every_order_of_a_few_rows_is_equally_likely(size, orders):
    found, outcomes = np.unique(permutations(size, 6000), axis=0, return_inverse=True)
    assert len(found) == orders
    assert unevenness(outcomes, orders) < 4


@pytest.mark.parametrize("size", [7, 32, 33, 50, 64, 129])
def test_places_neighbours_and_parity_are_as_even_as_a_true_permutations(size):
    count = 2000
    true = np.random.default_rng(0).permuted(np.tile(np.arange(size), (count, 1)), axis=1)
    for drawn in (true, permutations(size, count)):
        inversions = sum((drawn[:, at, None] > drawn[:, at:]).sum(axis=1) for at in range(size))
        assert unevenness(drawn * size + np.arange(size), size * size) < 4
        assert unevenness(np.diff(drawn) % size - 1, size - 1) < 4
        assert abs((inversions % 2).mean() - 0.5) < 0.05


def test_one_large_shuffle_looks_like_a_true_permutation():
    size = 100_003
    for drawn in (np.random.default_rng(0).permutation(size), permutations(size, 1)[0]):
        cells = drawn * 50 // size
        assert abs(unevenness(cells * 50 + np.arange(size) * 50 // size, 2500, 49**2)) < 4
        for lag in (1, 2, 256, 512):
            assert abs(unevenness(cells[lag:] * 50 + cells[:-lag], 2500, 49**2)) < 4


def test_epochs_and_seeds_draw_independent_orders():
    dataset, orders = shared(), []
    for seed in range(6):
        sampler = BatchSampler(dataset, 108, shuffle=True, seed=seed)
        orders += [tuple(batch) for _epoch in range(6) for batch in sampler]
    assert len(set(orders)) == 36
    assert unevenness(np.array(orders) // 12 * 9 + np.arange(108) // 12, 81) < 4


@pytest.mark.parametrize("shuffle", SHUFFLES, ids=repr)
def test_every_position_keeps_its_stage_and_component(shuffle):
    written, loader = list(Loader(staged(), 5)), Loader(staged(), 5, shuffle=shuffle)
    for _epoch in range(3):
        batches = list(loader)
        assert sorted(values(batches)) == list(range(43))
        assert (values(batches) == values(written)) == (shuffle is False)
        for name in ("stage", "component"):
            assert values(batches, name) == values(written, name)


@pytest.mark.parametrize("shuffle", SHUFFLES, ids=repr)
def test_all_rows_of_a_component_come_before_any_repeat(shuffle):
    few, many = (manifest(f"SELECT sample_id FROM samples WHERE n {w}") for w in ("< 5", ">= 78"))
    corpus(UNEVEN_SHARDS).mix({few: 1, many: 1}, "mixed.manifest", size=60)

    drawn = values(Loader(ManifestDataset("mixed.manifest"), 8, shuffle=shuffle))

    repeated = [n for n in drawn if n < 5]
    assert [sorted(repeated[at : at + 5]) for at in range(0, 30, 5)] == [list(range(5))] * 6
    assert np.abs(np.cumsum([1 if n < 5 else -1 for n in drawn])).max() <= 2


@pytest.mark.parametrize("by", ["n", "n % 5, n"])
def test_shards_move_whole_and_keep_their_rows_in_order(by):
    dataset = shared(f"SELECT sample_id FROM samples ORDER BY {by}", STAGED_SHARDS)
    written, loader, seen = values(Loader(dataset, 50)), Loader(dataset, 4, shuffle=Shards()), set()
    for _epoch in range(4):
        batches = list(loader)
        home = dict(zip(values(batches), values(batches, "home"), strict=True))
        shards = [shard for shard, _ in groupby(home.values())]
        assert sorted(shards) == list(range(6))
        assert values(batches) == sorted(written, key=lambda n: shards.index(home[n]))
        seen.add(tuple(shards))
    assert len(seen) > 2


@pytest.mark.parametrize(("rows", "window"), [(1, 1), (6, 3), (10, 1), (7, 4), (50, 9), (500, 2)])
def test_blocks_are_read_a_window_at_a_time(rows, window):
    for seed in range(5):
        drawn = order(shared(), shuffle=Blocks(rows, window), seed=seed)
        assert sorted(drawn) == list(range(108)) != drawn
        left, begun = Counter(at // rows for at in drawn), set()
        for at in drawn:
            left[at // rows] -= 1
            begun.add(at // rows)
            assert sum(left[block] > 0 for block in begun) <= window


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"shuffle": True}, [0, 1, 6, 11, 32, 26, 41, 23, 24]),
        ({"shuffle": Shards()}, [0, 5, 10, 17, 36, 39, 22, 27, 24]),
        ({"shuffle": Blocks(3, 2)}, [8, 9, 15, 3, 40, 23, 37, 31, 24]),
        ({"batching": GroupBy("kind")}, [1, 3, 8, 12, 20, 25, 27, 41, 36]),
        ({"shuffle": True, "batching": GroupBy("kind")}, [0, 2, 13, 12, 22, 24, 23, 33, 29]),
        (
            {"shuffle": True, "batching": GroupBy("kind", False)},
            [0, 3, 7, 2, 39, 36, 23, 38, 31],
        ),
        ({"shuffle": True, "batching": ByLength(2)}, [8, 1, 6, 10, 35, 42, 29, 30, 39]),
    ],
)
def test_order_is_pinned(options, expected):
    """Saved states depend on these. A change to any needs a new order version."""
    assert order(staged(), 4, seed=7, **options)[::5] == expected


def test_large_permutations_are_pinned():
    assert order(shared(), shuffle=True, seed=7)[:8] == [8, 12, 63, 46, 52, 68, 27, 82]
    assert permute(np.arange(3), 10**12, 7).tolist() == [777493980380, 733398810079, 97171842302]
