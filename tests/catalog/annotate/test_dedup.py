"""`catalog dedup`."""

import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from catalog import Catalog, ShardcatError
from catalog.annotate.dedup import by_cosine
from tests.support import column, fetch, rows_of, run, write_jsonl, write_parquet
from tests.support.prose import PROSE, jaccard, random_text


def edited(draws, text, count):
    words = text.split()
    for at in draws.sample(range(len(words)), count):
        words[at] = random_text(draws, 1)
    return " ".join(words)


def build(cat, name, texts, shards=1):
    for shard in range(shards):
        rows = {"text": texts[shard::shards], "n": range(shard, len(texts), shards)}
        write_parquet(f"{name}/{shard}.parquet", rows)
    cat.build(name)


def groups(cat, name="web"):
    return column(cat, f"SELECT dup_group FROM by_dataset.{name} ORDER BY n")


def test_near_duplicates_are_grouped_across_datasets_and_others_are_not(cat):
    draws = random.Random(0)
    texts = [random_text(draws, 200) for _ in range(3000)]
    near = [edited(draws, text, 2) for text in texts[:1000]]
    far = [edited(draws, text, 14) for text in texts[1000:2000]]
    build(cat, "web", texts, 3)
    build(cat, "more", near + far)
    report = cat.dedup("web", "more", on="text")

    assert all(0.9 <= jaccard(a, b) < 0.97 for a, b in zip(texts, near, strict=False))
    ours, theirs = groups(cat), groups(cat, "more")
    same = [a == b for a, b in zip(ours, theirs, strict=False)]
    assert sum(same[:1000]) >= 990 and not any(same[1000:]) and len(set(ours)) == 3000
    sizes = Counter(ours + theirs)
    assert all(
        sizes[g] == size for g, size in fetch(cat, "SELECT dup_group, dup_size FROM samples")
    )
    assert column(cat, "SELECT count(*) FROM samples WHERE dup_group = draw_key") == [len(sizes)]
    assert [(d.name, d.duplicate_rows) for d in report.datasets] == [
        ("more", 0),
        ("web", sum(same)),
    ]

    cat.dedup("web", "more", on="text", threshold=0.4)
    assert sum(a == b for a, b in zip(groups(cat), groups(cat, "more"), strict=False)) > 1900


def test_groups_do_not_depend_on_workers_or_build_order_and_new_shards_cost_their_own(cat, caplog):
    texts = [*PROSE, *(text.upper() for text in PROSE[::3]), *PROSE[::5]]
    build(other := Catalog("other.duckdb"), "web", texts, 4)
    other.dedup("web", on="text", workers=2)
    Path("web/0.parquet").rename("later")
    cat.build("web")
    assert cat.dedup("web", on="text").signed == 3
    Path("later").rename("web/0.parquet")
    cat.build("web")

    assert cat.dedup("web", on="text").signed == 1
    assert groups(cat) == groups(other)
    again = cat.dedup("web", on="text")
    assert (again.signed, again.annotated, caplog.text) == (0, 0, "")


def test_the_hash_is_stable(cat):
    """At this threshold, which of these pairs are joined is a matter of the hashes' chance."""
    draws = random.Random(1)
    texts = [random_text(draws, 100) for _ in range(40)]
    build(cat, "web", texts + [edited(draws, text, 2) for text in texts])
    cat.dedup("web", on="text")

    found = groups(cat)
    assert (
        "".join(str(int(a == b)) for a, b in zip(found, found[40:], strict=False))
        == "1101111101101001110111010111110111011100"
    )


def test_short_empty_and_repeated_texts(cat, caplog):
    texts = [
        "Hi there!",
        "hi there",
        "hi",
        "",
        None,
        "?!",
        "there hi",
        *["Accept all cookies"] * 20_000,
    ]
    build(cat, "web", texts)
    printed = run("dedup", "web", "--on", "text").ok()

    sizes = column(cat, "SELECT dup_size FROM samples ORDER BY n")
    assert sizes == [2, 2, 1, 1, 1, 1, 1, *[20_000] * 20_000]
    assert "20,000" in printed and "0.parquet row 1: hi there" in printed
    assert (
        rows_of(cat, "SELECT sample_id FROM samples WHERE n = 1")[0]["dup_group"] == groups(cat)[0]
    )


@pytest.mark.parametrize("most_exact", [10_000, 100])
def test_embeddings_are_grouped_by_cosine(cat, monkeypatch, most_exact):
    if most_exact == 100:
        pytest.importorskip("faiss")
    monkeypatch.setattr(by_cosine, "MOST_EXACT", most_exact)
    monkeypatch.setattr(by_cosine, "_CLUSTER_ROWS", 200)
    monkeypatch.setattr(by_cosine, "_BLOCK", 300)
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(1000, 48))
    near = 3 * (vectors[:500] + 0.1 * rng.normal(size=(500, 48)))
    lists = [*np.concatenate([vectors, near, vectors[[999] * 50]]).tolist(), None, [0.0] * 48]
    cat.build(write_parquet("web/0.parquet", {"e": lists, "n": range(len(lists))}).parent)
    cat.dedup("web", on="e", threshold=0.95)

    found = groups(cat)
    assert sum(a == b for a, b in zip(found[:500], found[1000:1500], strict=True)) >= 495
    assert set(found[1500:1550]) == {found[999]} and len(set(found[:1000] + found[-2:])) == 1002


def test_what_cannot_be_deduplicated_is_refused(cat):
    rows = [{"text": "a", "n": 1, "e": [1.0, 2.0]}, {"text": "b", "n": 2, "e": [1.0]}]
    cat.build(write_jsonl("web/0.jsonl", rows).parent)
    for options, message in (
        ({"on": "txt"}, "no column 'txt'"),
        ({"on": "n"}, r"0\.jsonl.*not text"),
        ({"on": "text", "threshold": 80}, "from 0.4 to 1"),
        ({"on": "e"}, "Give --threshold"),
        ({"on": "e", "threshold": 0.9}, r"0\.jsonl: row 1 has 1 numbers"),
    ):
        with pytest.raises(ShardcatError, match=message):
            cat.dedup("web", **options)


def test_a_shard_with_no_words_has_only_groups_of_one(cat):
    build(cat, "web", ["", "?"])

    assert cat.dedup("web", on="text").datasets[0].duplicate_rows == 0
