"""A manifest's recipe, run elsewhere, gives its fingerprint."""

import os
import shlex
import subprocess
from contextlib import chdir
from pathlib import Path

import duckdb
import pytest

from catalog import Catalog
from catalog.select.run import as_words
from tests.support import CHECKOUT, EVERYTHING, column, run, write_bytes, write_jsonl, write_npy
from tests.support.runs import train

ODD = "it's $(touch hacked) `x`"


def followed(manifest):
    """The manifest's fingerprint and facts after its recipe is run in a new folder."""
    facts, folder = Catalog().show(manifest), Path("again", str(len(list(Path().glob("again/*")))))
    folder.mkdir(parents=True)
    with chdir(folder):
        for line in facts["recipe"]:
            if (words := shlex.split(line, comments=True))[:1] == ["catalog"]:
                run(*words[1:]).ok()
            else:
                subprocess.run(["bash", "-ec", line], check=True)
        assert Catalog().show(words[-1])["fingerprint"] == facts["fingerprint"]
        assert not Path("hacked").exists()
    return facts["recipe"]


def refusal(manifest):
    """The message of the first line of its recipe that fails."""
    recipe, folder = Catalog().show(manifest)["recipe"], Path(f"again-{len(os.listdir())}")
    folder.mkdir()
    with chdir(folder):
        outcomes = (run(*shlex.split(line)[1:]) for line in recipe)
        return next(outcome for outcome in outcomes if outcome.status).failed()


def pages(name, numbers):
    rows = [{"n": n, "text": " ".join(f"w{n}x{at}" for at in range(9))} for n in numbers]
    return write_jsonl(f"web/{name}.jsonl", rows)


def test_builds_annotations_and_earlier_manifests_are_all_in_it(cat):
    def rows(first):
        return [{"n": n, "text": f"page {n % 17} of {ODD}"} for n in range(first, first + 12)]

    write_npy("scores/0.npy", range(12))
    cat.build(
        write_jsonl("web/0.jsonl", rows(0)).parent, sidecar={"score": "scores"}, payload="text"
    )
    early = cat.manifest("-- All so far\nSELECT sample_id, n FROM samples", "a/part.manifest")
    write_bytes("more/0.tsv", "\n".join(f"{r['n']}\t{r['text']}" for r in rows(12)).encode())
    cat.build("more/*.tsv", name=ODD, columns="n,text")
    cat.build(write_bytes("far/1.tsv", b"99\tlast").parent, name=ODD, add=True)
    cat.dedup("web", ODD, on="text")
    Path("kinds.py").write_text(
        "def kind(batch): return {'kind': [n % 3 for n in batch['n'].to_pylist()]}"
    )
    cat.annotate("web", function="kinds.py:kind", where="dup_size > 0")
    cat.build(name="web", domain="kind")
    late = cat.select(
        "b/part.manifest",
        from_="web",
        where=f"n NOT IN (FROM banned) AND dup_group = draw_key AND dataset != $${ODD}$$",
        with_={"banned": write_bytes("banned.csv", b"n\n3\n")},
        rows=6,
        by="-score",
        weights={0: 1, 1: 2, 2: 1},
        shortfall="redistribute",
        carry="n",
    )
    first = cat.mix({late: 0.5, early: 1}, "first", seed=3)
    state = train(first, 2)[1]
    cat.remaining(first, state, "rest", seen="seen")
    cat.select("next", rows=20, after={"rest": train("rest", 1)[1]})
    os.rename("next", "-moved")
    cat.path.unlink()

    followed("seen")
    recipe = followed("./-moved")
    assert sum(line.startswith("catalog dedup") for line in recipe) == 1
    assert "\n".join(recipe) in run("show", "./-moved").ok()


def test_names_that_look_like_options_or_lists_replay(cat):
    write_bytes("table/0.tsv", b"one two\t1\nthree four\t2\n")
    cat.build("table", name="-dash", columns=["text", 'a,"b"=c'])
    cat.annotate("-dash", hash="text")
    cat.dedup("-dash", on="text")
    cat.build("table", name="part", columns="text,n")
    cat.select("./part", from_="-dash", rows=1, carry='a,"b"=c,text_hash,dup_size')
    tables = {"x=y": write_bytes("a=b.csv", b"k\n1\n")}
    cat.select("out", from_="./part", rows=1, with_=tables, where='1 IN (FROM "x=y")')

    followed("out")


def test_recipe_that_relied_on_the_defaults_of_an_earlier_release_runs(cat, numbers, monkeypatch):
    def as_stored_then(*arguments):
        words = as_words(*arguments)
        del words[(at := words.index("--shortfall")) : at + 2]
        return [*words, "--temperature", "2.0", "--normalize"]

    with monkeypatch.context() as patch:
        patch.setattr("catalog.select.run.as_words", as_stored_then)
        weights = {True: 1, False: 1}
        cat.select("old", rows=6, per="n < 1", weights=weights, shortfall="redistribute")

    followed("old")


def test_what_no_command_can_make_is_named(cat, numbers):
    cat.annotate("data", function=lambda batch: batch["n"], as_="same")
    assert cat.shell("-c", "CREATE TABLE picks AS SELECT 1 AS n") == 0
    recipe = cat.show(cat.manifest("SELECT sample_id FROM samples JOIN picks USING (n)", "m"))[
        "recipe"
    ]

    assert [line for line in recipe if line.startswith("#")] == [
        "# In Python: annotate 'data' with the function of 'same'.",
        "# Not recorded: how the catalog got picks.",
    ]
    assert cat.show(CHECKOUT / "tests/stored/v2/windows.manifest")["recipe"] == []


def test_macros_and_views_are_made_where_they_are_needed(cat, numbers):
    with duckdb.connect(cat.path) as connection:
        connection.execute("""
            CREATE MACRO n(x, step := 2) AS x % step;
            CREATE MACRO "is even"(x) AS n(x) = 0;
            CREATE MACRO unused(x) AS x""")
    plain = cat.manifest(f"{EVERYTHING} WHERE n = 2", "plain")
    assert "MACRO" not in str(cat.show(plain)["recipe"])
    cat.annotate("data", hash="text", where='"is even"(n)')
    with duckdb.connect(cat.path) as connection:
        connection.execute("CREATE VIEW hashed AS FROM samples WHERE text_hash IS NOT NULL")

    assert cat.manifest("SELECT sample_id FROM hashed", "m").rows == 6
    assert "unused" not in str(followed("m"))


def test_manifests_from_before_and_after_a_dump_are_each_made_from_their_shards(cat):
    cat.build(pages("1", range(4)).parent)
    cat.annotate("web", hash="text")
    early = cat.manifest("SELECT sample_id, text_hash FROM samples", "early")
    cat.build(pages("2", range(4, 8)).parent)
    cat.annotate("web")
    late = cat.manifest("SELECT sample_id, text_hash FROM samples", "late")
    cat.mix({late: 1, early: 1}, "both")
    pages("3", [8])

    followed("both")


@pytest.mark.slow
def test_dumps_are_taken_in_their_order_so_that_sides_are_the_same(cat):
    cat.build(pages("2026", range(30)).parent)
    cat.build(write_jsonl("books/0.jsonl", [{"n": 99, "text": "a b c d e f"}]).parent)
    cat.dedup("web", "books", on="text")
    run("annotate", "web", "books", "--split", "test=0.5", "--split-by", "dup_group").ok()
    cat.build(pages("2025", range(40)).parent)  # It sorts first, so each group gets another name.
    run("annotate", "web", "books").ok()
    cat.manifest("SELECT sample_id, split FROM samples", "m")

    recipe = followed("m")
    assert sum("--split " in line for line in recipe) == 2


@pytest.mark.parametrize("changed", ["web/2.jsonl", "labels.jsonl", "few.jsonl"])
def test_it_stops_at_an_input_that_has_changed(cat, changed):
    cat.build(pages("1", range(2)).parent, between=["1.jsonl,1.jsonl"])
    cat.build(pages("3", range(2, 4)).parent)
    cat.annotate("web", join=write_jsonl("labels.jsonl", [{"n": 1, "good": True}]), on="n")
    few = write_jsonl("few.jsonl", [{"n": 1}])
    if changed == "labels.jsonl":  # Even before the manifest is made, which does not read it.
        write_jsonl(changed, [{"n": 0, "good": True}])
    cat.manifest(f"{EVERYTHING} WHERE n IN (FROM few)", "m", with_={"few": few})
    write_jsonl(changed, [{"n": 0, "good": True}])

    assert ("'web' is not the dataset" if "/" in changed else changed) in refusal("m")


def test_it_stops_if_the_result_differs(cat, numbers):
    cat.manifest("SELECT sample_id, uuid()::VARCHAR AS luck FROM samples", "m")
    assert "its fingerprint is" in refusal("m")


def test_between_takes_some_of_the_new_shards_for_one_run(cat):
    for name in 1, 2, 3, 10, 20:
        pages(name, [name])
    assert "--between" in run("build", "web", "--between", "4.jsonl,5.jsonl").failed()
    assert "FIRST,LAST" in run("build", "web", "--between", "1.jsonl").failed(2)

    cat.build("web", between=[("2.jsonl", "10.jsonl")])
    assert cat.build("web", between="1.jsonl,1.jsonl").missing == []
    assert column(cat, "SELECT n FROM samples ORDER BY n") == [1, 2, 3, 10]
    assert cat.build(name="web").rows == 5
