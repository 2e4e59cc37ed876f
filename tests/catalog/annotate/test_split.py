"""`annotate --split`: a row keeps its side for good."""

import shutil
from collections import Counter

import pytest

from catalog import Catalog, ShardcatError
from catalog.annotate import run as annotate_run
from tests.support import (
    column,
    fetch,
    image_bytes,
    pixels,
    run,
    write_bytes,
    write_jsonl,
    write_npy,
    write_parquet,
    write_tar,
)

HALF = {"split": "validation=0.5", "split_by": "dup_group"}


def pages(path, numbers):
    rows = [{"n": n, "text": " ".join(f"w{n}x{at}" for at in range(9))} for n in numbers]
    return write_jsonl(path, rows).parent


def sides(cat, by="n"):
    """Each value's one side."""
    pairs = fetch(cat, f"SELECT DISTINCT {by}, split FROM samples")
    assert len(dict(pairs)) == len(pairs) and None not in dict(pairs).values()
    return dict(pairs)


def test_shares_are_met_and_select_takes_only_train(cat):
    write_parquet("web/0.parquet", {"n": range(4000)})
    cat.build("web")
    cat.build(write_parquet("books/0.parquet", {"n": [-1]}).parent)
    cat.annotate("web", split={"train": 0.7, "test": 0.1, "calibration": 0.2})

    counts = Counter(column(cat, "SELECT split FROM by_dataset.web"))
    assert counts == pytest.approx({"train": 2800, "test": 400, "calibration": 800}, abs=90)
    report = cat.select("m", rows=4001, shortfall="keep")
    assert report.rows == counts["train"] + 1
    assert report.held_out_splits == {side: counts[side] for side in ("calibration", "test")}


def test_sides_outlast_a_dump_a_killed_update_a_move_and_a_rewritten_shard(cat, monkeypatch):
    cat.build(pages("web/2026.jsonl", range(40)))
    cat.dedup("web", on="text")
    cat.annotate("web", **HALF)
    before = sides(cat)
    assert set(before.values()) == {"train", "validation"}

    cat.build(pages("web/2025.jsonl", range(20, 50)))  # It sorts first, which renames the groups.
    with pytest.raises(ShardcatError, match="catalog annotate web"):
        cat.select("m", rows=1)
    with pytest.raises(ShardcatError, match="'dup_group' is missing"):
        cat.annotate("web", **HALF)

    def killed(job, team, annotate_shard=annotate_run.annotate_shard):
        if job.annotator.name == "split" and job.shard.name == "2026.jsonl":
            raise KeyboardInterrupt
        return annotate_shard(job, team)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(annotate_run, "annotate_shard", killed)
        cat.annotate("web", workers=1)
    cat.annotate("web", keep_in="elsewhere")
    shutil.rmtree("catalog.duckdb.annotations")
    cat.annotate("web")
    assert before.items() < (grown := sides(cat)).items()

    pages("web/2025.jsonl", range(55, 19, -1))
    cat.build(pages("web/2026.jsonl", range(39, -5, -1)))
    cat.annotate("web")
    assert grown.items() < sides(cat).items()
    assert cat.annotate("web").annotated == 0


def test_held_out_rows_of_merged_groups_are_excluded_for_good(cat):
    def regroup(groups):
        write_npy("groups/0.npy", groups[:30])
        if len(groups) > 30:
            write_npy("groups/1.npy", groups[30:])
        cat.build("web", sidecar={"family": "groups"})
        cat.annotate("web", split="test=0.3,validation=0.3", split_by="family")
        return sides(cat)

    pages("web/0.jsonl", range(30))
    before = regroup(groups := list(range(30)))
    train, test, validation = (
        [n for n in groups if before[n] == side] for side in ("train", "test", "validation")
    )
    groups[test[0]], groups[test[1]], groups[test[2]] = train[0], validation[0], test[3]
    pages("web/1.jsonl", [30, 31, 32])

    after = regroup([*groups, train[0], validation[0], test[3]])

    merged = dict.fromkeys([test[0], test[1], validation[0]], "excluded")
    assert after == before | merged | {30: "train", 31: "excluded", 32: "test"}
    assert regroup(list(range(33))) == after
    assert cat.select("m", rows=33, shortfall="keep").rows == len(train) + 1


def test_groups_that_span_datasets_get_one_side(cat):
    cat.build(pages("web/0.jsonl", range(30)))
    cat.dedup("web", on="text")
    cat.annotate("web", **HALF)
    before = sides(cat)
    cat.build(pages("books/0.jsonl", range(10, 40)))
    cat.dedup("web", "books", on="text")

    run("annotate", "books", "web", "--split", "validation=.5", "--split-by", "dup_group").ok()

    assert before.items() < sides(cat).items()
    cat.drop("books")
    cat.annotate("web")
    assert sides(cat) == before


@pytest.mark.parametrize("by", [None, "patient"])
def test_sides_that_follow_from_the_rows_are_the_same_in_any_catalog(cat, by):
    def rows(numbers, **more):
        return [{"n": n, "patient": n // 2, "meta": {"tags": [n]} | more} for n in numbers]

    cat.build(write_jsonl("d/0.jsonl", rows(range(40))).parent)
    cat.annotate("d", split="test=0.5", split_by=by)
    before = sides(cat)
    cat.build(write_jsonl("d/0.jsonl", rows([50.5], late=True) + rows(range(39, -1, -1))).parent)
    cat.annotate("d")
    (other := Catalog("other.duckdb")).build("d")
    other.annotate("d", split="test=0.5", split_by=by)

    assert before.items() < sides(cat).items() == sides(other).items()
    assert set(sides(cat, by or "n").values()) == {"train", "test"}


@pytest.mark.slow
def test_pictures_keep_their_sides_when_one_joins_them(cat):
    def built(numbers):
        pictures = {f"{n:02}.png": image_bytes(pixels(n)) for n in numbers}
        for name, content in pictures.items():
            write_bytes(f"loose/cats/{name}", content)
        cat.build("loose")
        cat.build(write_tar("tars/0.tar", pictures).parent)

    built(range(1, 13))
    run("annotate", "loose", "tars", "--split", "test=0.5").ok()
    before = sides(cat, "coalesce(path, key)")
    built(range(13))
    run("annotate", "loose", "tars").ok()

    assert before.items() < sides(cat, "coalesce(path, key)").items()


def test_an_existing_split_is_refused(cat):
    cat.build(pages("hub/train/0.jsonl", range(4)).parent)
    with pytest.raises(ShardcatError, match="--as"):
        cat.annotate("hub", split="test=0.5")

    cat.annotate("hub", split="test=0.5", as_="fold")
    for other in {"split": "test=0.4"}, {"split": "test=0.5", "split_by": "n"}:
        with pytest.raises(ShardcatError, match="--as"):
            cat.annotate("hub", as_="fold", redo=True, **other)
    assert cat.annotate("hub", split="test=.5", as_="fold").annotated == 0


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("test", "share above 0"),
        ("test=0", "share above 0"),
        ("test=0.1,test=0.2", "each side once"),
        ("excluded=0.1", "is taken"),
        ("test=10", "add up to 1"),
        ("train=0.5,test=0.1", "add up to 1"),
        ("test=0.1 --where n>1", "--where"),
        ("test=0.1 --split-by m", "no column 'm'"),
        ("test=0.1 --across nothing", "no dataset 'nothing'"),
    ],
)
def test_bad_options_are_refused(cat, numbers, words, named):
    outcome = run("annotate", "data", "--split", *words.split())
    assert outcome.status and named in outcome.stderr
    assert "split" not in cat.query("FROM samples").column_names
