"""`catalog show`: what it says of a catalog, and of a manifest with or without one."""

import json
from pathlib import Path

import pytest

from catalog import Catalog
from tests.support import EVERYTHING, run, write_jsonl, write_parquet


@pytest.fixture
def web(cat):
    write_jsonl("web/a.jsonl", [{"tokens": 1000, "text": "x" * 999}, {"tokens": 500, "text": "y"}])
    write_jsonl("web/b.jsonl", [{"tokens": 7, "text": "z"}])
    cat.build("web")


def test_show_describes_the_catalog(cat, web):
    facts = json.loads(run("show", "--json").ok())

    assert facts == cat.show()
    [dataset] = facts["datasets"]
    assert [dataset[key] for key in ("name", "shards", "rows", "tokens")] == ["web", 2, 3, 1507]
    assert [c["name"] for c in dataset["columns"] if c["payload"]] == ["text"]
    printed = run("show").ok()
    assert "1,507" in printed
    assert "text_length" in printed


def test_show_describes_a_manifest_without_the_catalog(cat, web):
    sql = "SELECT sample_id, tokens FROM samples WHERE tokens > 100"
    written = cat.manifest(sql, "m.manifest")
    cat.path.unlink()

    facts = json.loads(run("show", "m.manifest", "--json").ok())

    assert [facts[key] for key in ("rows", "tokens", "shards", "sql")] == [2, 1500, 1, sql]
    assert (facts["datasets"], facts["fingerprint"]) == ({"web": 2}, written.fingerprint)
    printed = run("show", "m.manifest").ok()
    assert "2 rows, 1,500 tokens from 1 shard" in printed
    assert sql in printed


@pytest.fixture
def mixed(cat):
    for shard in range(2):
        rows = [{"source": "ab"[n % 2], "domain": "xy"[shard], "tokens": 10} for n in range(4)]
        write_parquet(f"mixed/s{shard}.parquet", rows)
    cat.build("mixed")


def rows_by(facts, column):
    return {entry["value"]: entry["rows"] for entry in facts["by"][column]}


def test_show_breaks_a_mix_down(cat, mixed):
    cat.manifest(f"{EVERYTHING} WHERE domain = 'x'", "big")
    cat.manifest(f"{EVERYTHING} WHERE domain = 'y' AND row_idx = 0", "small")
    cat.mix({"big": 1, "small": 1}, "m")

    facts = cat.show("m")

    assert (facts["rows"], facts["samples"], facts["tokens"]) == (8, 5, 80)
    assert facts["repeats"] == [{"copies": 1, "samples": 4}, {"copies": 4, "samples": 1}]
    assert rows_by(facts, "source") == {"a": 6, "b": 2}
    assert rows_by(facts, "domain") == {"x": 4, "y": 4}
    assert rows_by(facts, "component") == {"big": 4, "small": 4}
    small = {"values": ["small"], "wanted": 4, "available": 1, "delivered": 4}
    assert facts["mixture"]["parts"][1] == small
    assert [shard["share"] for shard in facts["shard_use"]] == [1, 0.25]
    assert facts["cache_bytes"] > 0
    assert "1 of 5 samples, up to 4 times" in run("show", "m").ok()


def test_without_its_catalog_show_lacks_only_what_needs_it(cat, mixed, caplog, monkeypatch):
    monkeypatch.setenv("SHARDCAT_CACHE_LIMIT", "1GB")
    cat.select("m", tokens=40, per="domain", weights={"x": 1, "y": 3})
    full = cat.show("m")
    cat.path.unlink()
    write_jsonl("other/s.jsonl", [{"domain": "z"}])
    other = Catalog("other.duckdb")
    other.build("other", name="mixed")

    del full["by"]["domain"]
    assert cat.show("m") == full == other.show("m")
    assert "domain cannot be looked up" in caplog.text
    assert [part["delivered"] for part in full["mixture"]["parts"]] == [10, 30]


def test_show_lists_stale_shards(cat, web):
    cat.manifest(EVERYTHING, "m")
    assert cat.show("m")["stale"] == []
    Path("web/a.jsonl").write_text("{}")
    Path("web/b.jsonl").unlink()

    changed, missing = cat.show("m")["stale"]

    assert "a.jsonl has changed" in changed["problem"]
    assert "b.jsonl is missing" in missing["problem"]
    assert "Stale shards: 2" in run("show", "m").ok()
