"""On a machine of many cores, SHARDCAT_MEMORY_LIMIT bounds how many shards are scanned at once."""

import pytest

from catalog.jobs import pool
from tests.support import write_numbers


@pytest.mark.parametrize(
    ("limit", "asked", "used"),
    [("", None, 12), ("4GB", None, 8), ("100MB", None, 2), ("4GB", 10, 10)],
)
def test_the_limit_lowers_the_default_workers(cat, monkeypatch, limit, asked, used):
    counts = []
    monkeypatch.setenv("SHARDCAT_MEMORY_LIMIT", limit)
    monkeypatch.setattr(pool, "cores", lambda: 64)
    monkeypatch.setattr(pool, "_POOL_BYTES", 0)
    monkeypatch.setattr(
        pool.Team, "map", lambda team, f, tasks, _: counts.append(team.count) or map(f, tasks)
    )
    for n in range(12):
        write_numbers(f"data/s{n}.arrow", n)

    assert cat.build("data", workers=asked).scanned == 12
    assert counts == [used]
