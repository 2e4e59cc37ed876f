"""uniform, gumbel and bucket: fixed for ever, well spread, and the same in any catalog."""

import hashlib
import itertools

import numpy as np
import pytest

from catalog import Catalog
from tests.support import build_numbers, chi_squared, column, fetch, write_arrow

ROWS = 20_000
# Chi-squared with 99 degrees of freedom passes this once in a million times.
MOST_CHI_SQUARED = 181


@pytest.fixture
def many(cat):
    for shard in range(2):
        write_arrow(f"data/s{shard}.arrow", {"n": np.arange(shard, ROWS, 2)})
    cat.build("data")
    return cat


def draws(cat, *expressions):
    table = cat.query(f"SELECT {', '.join(expressions)} FROM samples ORDER BY dataset_row")
    return [values.to_numpy() for values in table.columns]


def chi_squared_of_100(cells):
    counts = np.bincount(cells.astype(int), minlength=100)
    assert len(counts) == 100
    return chi_squared(counts)


def test_golden_values(cat):
    """Users' splits depend on these. A change here silently moves rows between train and test."""
    build_numbers(cat, shards=2, rows=2)
    keys = column(cat, "SELECT draw_key FROM samples ORDER BY dataset_row")
    assert keys == [
        499740169706118476,
        15870654668057354721,
        5032359705645621801,
        10991454696228495990,
    ]
    pairs = "(VALUES (0, 0), (1, 0), (1, 7), (18446744073709551615, 2147483648)) t(key, seed)"
    assert column(cat, f"SELECT uniform(key, seed) FROM {pairs}") == [
        0.5412336656005764,
        0.7798965108134509,
        0.47688169900008603,
        0.5023922503918828,
    ]
    assert column(cat, f"SELECT gumbel(key, seed) FROM {pairs}") == pytest.approx(
        [1.4958511426388454, 2.1152307407054796, 1.0033147631335113, -1.3416239777312047], rel=1e-12
    )


def test_bucket_is_the_md5_of_the_text(cat, numbers):
    def expected(text):
        return int(hashlib.md5(text.encode()).hexdigest()[:15], 16) % 1000

    found = fetch(cat, "SELECT bucket('slide é', 1000), bucket(42, 1000), bucket(NULL, 1000)")
    assert found == [(expected("slide é"), expected("42"), None)]


def test_draws_follow_their_distributions(many):
    uniform, counted, gumbel, buckets = draws(
        many, "uniform(draw_key, 0)", "uniform(n, 0)", "gumbel(draw_key, 0)", "bucket(n, 100)"
    )
    assert 0 < uniform.min() <= uniform.max() < 1
    assert len(set(uniform)) == ROWS
    for cells in (uniform * 100, counted * 100, np.exp(-np.exp(-gumbel)) * 100, buckets):
        assert chi_squared_of_100(cells) < MOST_CHI_SQUARED


def test_seeds_macros_and_neighbouring_rows_are_independent(many):
    streams = draws(
        many,
        *(f"uniform(draw_key, {seed})" for seed in (0, 1, 2, 3, -1, 2**32)),
        "exp(-exp(-gumbel(draw_key, 0)))",
    )
    streams.append(np.roll(streams[0], 1))
    for one, other in itertools.combinations(streams, 2):
        assert chi_squared_of_100(np.floor(one * 10) * 10 + np.floor(other * 10)) < MOST_CHI_SQUARED


def test_draws_do_not_depend_on_threads(cat, monkeypatch):
    # DuckDB shares out a table in groups of 122,880 rows.
    write_arrow("data/s.arrow", {"n": np.arange(250_000)})
    cat.build("data")
    sql = "SELECT n FROM samples WHERE uniform(draw_key, 1) < 0.1 ORDER BY gumbel(draw_key, 2)"
    chosen = []
    for threads in (1, 2):
        monkeypatch.setenv("SHARDCAT_THREADS", str(threads))
        assert column(cat, "SELECT current_setting('threads')") == [threads]
        chosen.append(column(cat, sql))
    assert chosen[0] == chosen[1]
    assert len(chosen[0]) == pytest.approx(25_000, rel=0.03)


def test_draws_do_not_depend_on_the_order_of_building_or_on_the_root(cat, numbers):
    other = Catalog("other.duckdb")
    for shard in (2, 0, 1):
        write_arrow(f"elsewhere/s{shard}.arrow", {"n": range(4 * shard, 4 * shard + 4)})
        other.build("elsewhere", name="data")

    ids = "SELECT sample_id FROM samples ORDER BY n"
    assert column(other, ids) != column(cat, ids)
    drawn = "SELECT draw_key, uniform(draw_key, 3), gumbel(draw_key, 3) FROM samples ORDER BY n"
    assert fetch(other, drawn) == fetch(cat, drawn)
