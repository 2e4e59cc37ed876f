"""`catalog diff` compares by identity, and counts repeats."""

import json

from catalog import Catalog
from tests.support import EVERYTHING, build_numbers, run, write_arrow, write_jsonl


def counts(facts):
    return facts["added"], facts["removed"], facts["shared"]


def test_repeats_count_as_rows(cat, numbers):
    a = cat.manifest("SELECT sample_id FROM samples, range(2) WHERE n < 4", "a")
    b = cat.manifest("SELECT sample_id FROM samples, range(3) WHERE n IN (2, 3, 11)", "b")
    cat.path.unlink()

    facts = json.loads(run("diff", "a", "b", "--json").ok())

    assert facts == cat.diff(a, b)
    assert counts(facts) == (5, 4, 4)
    assert counts(facts["samples"]) == (1, 2, 2)
    assert counts(cat.diff(b, a)) == (4, 5, 4)


def test_identity_holds_across_catalogs(cat, numbers):
    other = Catalog("other.duckdb")
    build_numbers(other, "first", shards=1)
    other.build(numbers)
    cat.manifest(EVERYTHING, "a")
    other.manifest(f"{EVERYTHING} WHERE dataset = 'data'", "b")
    other.manifest(f"{EVERYTHING} WHERE dataset = 'data' ORDER BY n DESC", "backwards")

    assert counts(cat.diff("a", "b")) == (0, 0, 12)
    assert "in the same order" in run("diff", "a", "b").ok()
    assert "in another order" in run("diff", "a", "backwards").ok()


def test_a_changed_shard_shares_no_rows(cat, numbers):
    cat.manifest(EVERYTHING, "a")
    write_arrow(numbers / "s1.arrow", [{"n": 99, "text": "new"}])
    cat.build(numbers)
    cat.manifest(EVERYTHING, "b")

    assert counts(cat.diff("a", "b")) == (1, 4, 8)
    assert "s1.arrow" in run("diff", "a", "b").ok()


def test_the_shift_by_source_and_domain(cat):
    rows = [{"source": "ab"[n % 2], "domain": "xy"[n // 2], "tokens": n + 1} for n in range(4)]
    write_jsonl("web/s.jsonl", rows)
    cat.build("web")
    cat.manifest(EVERYTHING, "a")
    cat.manifest(f"{EVERYTHING} WHERE domain = 'y'", "b")

    by = cat.diff("a", "b")["by"]

    shares = {e["value"]: (e["a"]["token_share"], e["b"]["token_share"]) for e in by["domain"]}
    assert shares == {"x": (0.3, 0), "y": (0.7, 1)}
    assert [(e["a"]["rows"], e["b"]["rows"]) for e in by["source"]] == [(2, 1), (2, 1)]
    assert "+30.0%" in run("diff", "a", "b").ok()
