"""Which files a build takes, where it writes, and that workers change nothing."""

import os
from pathlib import Path

from catalog import Catalog
from catalog.jobs import pool
from tests.support import (
    EVERYTHING,
    column,
    rows_of,
    run,
    snapshot,
    write_bytes,
    write_jsonl,
    write_parquet,
)


def test_parallel_build_equals_serial_build():
    for shard in range(8):
        # Each shard on its own would decide differently whether `text` is payload.
        rows = [
            {"n": shard * 10 + n, "text": "x" * (1 + shard % 2 * 900)} for n in range(9 - shard)
        ]
        write_parquet(f"data/s{shard}.parquet", rows)
    serial, pooled = Catalog("serial.duckdb"), Catalog("pooled.duckdb")

    serial.build("data", workers=1)
    pooled.build("data", workers=2)

    for sql in ("FROM samples ORDER BY dataset_row", "FROM shards", "FROM datasets"):
        assert pooled.query(sql).equals(serial.query(sql))
    assert rows_of(pooled) == rows_of(serial)
    one, other = serial.manifest(EVERYTHING, "a"), pooled.manifest(EVERYTHING, "b")
    assert one.fingerprint == other.fingerprint


def test_paths_may_be_folders_globs_or_files(cat):
    for path in ("data/en/a.jsonl", "data/en/b.jsonl", "data/fr/a.jsonl"):
        write_jsonl(path, [{"n": 1}])
    write_bytes("data/README.md", b"Not a shard.")
    write_bytes("data/.hidden.jsonl", b"Not a shard.")

    cat.build("data", name="folder")
    cat.build("data/*/a.jsonl", name="glob")
    cat.build("data/en/b.jsonl", "data/fr/a.jsonl", name="files")

    def shards(name):
        return column(cat, f"SELECT shard FROM shards WHERE dataset = '{name}'")

    assert shards("folder") == ["en/a.jsonl", "en/b.jsonl", "fr/a.jsonl"]
    assert shards("glob") == ["en/a.jsonl", "fr/a.jsonl"]
    assert shards("files") == ["en/b.jsonl", "fr/a.jsonl"]


def test_build_reports_its_totals_and_leaves_the_shards_alone():
    write_jsonl("web/a.jsonl", [{"tokens": 1200}, {"tokens": 34}])
    before = snapshot("web")

    assert "web: 2 rows, 1,234 tokens in 1 shard" in run("build", "web").ok()

    assert snapshot("web") == before
    assert sorted(os.listdir()) == ["catalog.duckdb", "web"]


def test_db_option_wins_over_the_environment(monkeypatch):
    write_jsonl("data/a.jsonl", [{"n": 1}])
    monkeypatch.setenv("CATALOG_DB", "environment.duckdb")

    run("build", "data", "--name", "a").ok()
    run("build", "data", "--name", "b", "--db", "option.duckdb").ok()

    assert column(Catalog("environment.duckdb"), "SELECT dataset FROM datasets") == ["a"]
    assert column(Catalog("option.duckdb"), "SELECT dataset FROM datasets") == ["b"]
    assert not Path("catalog.duckdb").exists()


def test_parquet_scanned_on_threads_equals_a_serial_build(cat, monkeypatch):
    for shard in range(5):
        write_parquet(f"data/s{shard}.parquet", {"n": [shard, None], "text": ["x" * 999] * 2})
    serial = Catalog("serial.duckdb")
    serial.build("data", workers=1)
    monkeypatch.setattr(pool, "_POOL_BYTES", 0)
    monkeypatch.setattr(pool, "_THREADED_TASK_BYTES", 0)
    monkeypatch.setattr(pool, "cores", lambda: 2)
    monkeypatch.setattr(pool.Team, "_in_processes", None)
    cat.build("data")
    assert cat.query("FROM samples ORDER BY 1") == serial.query("FROM samples ORDER BY 1")
