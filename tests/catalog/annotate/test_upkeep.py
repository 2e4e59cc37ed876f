"""`--where`, a bare `annotate`, and selections that read an unfinished or outdated annotation."""

import errno
from pathlib import Path

import pytest

from catalog import ShardcatError
from loaders.read.shard_file import ShardFile
from tests.support import build_numbers, column, rows_of, run, snapshot, write_jsonl, write_numbers
from tests.support.sharing import built_once

SCORER = """
def double(batch):
    with open("calls", "a") as file:
        print(*batch["n"].to_pylist(), file=file)
    return {"double": [2 * n for n in batch["n"].to_pylist()]}
"""


def called():
    text = Path("calls").read_text()
    Path("calls").write_text("")
    return list(map(int, text.split()))


def values(cat, name="double"):
    return column(cat, f'SELECT "{name}" FROM samples ORDER BY n')


def test_where_computes_only_its_rows_and_a_new_one_only_those_that_it_adds(cat, numbers, caplog):
    Path("scorer.py").write_text(SCORER)
    cat.annotate("data", function="scorer.py:double", where="n IN (5, 7) OR n >= 8")
    expected = [2 * n if n in (5, 7) or n >= 8 else None for n in range(12)]

    assert called() == [5, 7, 8, 9, 10, 11]
    assert values(cat) == [row.get("double") for row in rows_of(cat)] == expected
    assert caplog.text == ""
    cat.annotate("data", function="scorer.py:double", where="payload(sample_id, 'text') = 'row 1'")
    assert (called(), values(cat)) == ([1], [None, 2, *expected[2:]])
    cat.annotate("data", function="scorer.py:double")
    assert (called(), values(cat)) == ([0, 2, 3, 4, 6], list(range(0, 24, 2)))
    for where, message in ("double IS NULL", "Leave it out"), ("n < 0", "No row"), ("m", '"m"'):
        with pytest.raises(ShardcatError, match=message):
            cat.annotate("data", function="scorer.py:double", where=where)


def test_a_bare_annotate_brings_all_up_to_date_from_any_folder(cat, numbers, monkeypatch):
    Path("scorer.py").write_text(SCORER)
    cat.annotate("data", function="scorer.py:double", where="n % 2 = 0")
    cat.annotate("data", hash="double")
    cat.dedup("data", on="text")
    called()
    write_numbers(numbers / "s9.arrow", 12, 13, 0)
    cat.build(numbers)
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir(numbers)
        run("annotate", "data", "--db", cat.path).ok()

    assert called() == [12, 0]
    assert values(cat, "dup_size") == [2, 2, *[1] * 13]
    assert values(cat, "double_hash")[-2] is not None
    assert cat.annotate("data").annotated == 0


def test_a_bare_annotate_names_what_it_cannot_repeat(cat, numbers):
    with pytest.raises(ShardcatError, match="no annotation"):
        cat.annotate("data")
    cat.annotate("data", function=lambda batch: batch["n"], as_="same")
    cat.annotate("data", hash="text")
    write_numbers(numbers / "s9.arrow", 12)
    cat.build(numbers)

    with pytest.raises(ShardcatError, match="cannot repeat the annotation 'same'"):
        cat.annotate("data")
    assert all(values(cat, "text_hash"))


def refusal(write, *arguments, **options):
    try:
        write(*arguments, **options)
    except ShardcatError as error:
        return str(error)
    return ""


@built_once
def unfinished(cat):
    """The last shard of `data` lacks two annotations. `done` has them, and `other` has no `n`."""
    numbers = build_numbers(cat)
    cat.build(write_numbers("done/0.arrow", 20, 21).parent)
    cat.build(write_jsonl("other/0.jsonl", [{"k": 1}]).parent)
    for name in "data", "done":
        cat.annotate(name, function=lambda batch: batch["n"], as_="score")
        cat.annotate(name, hash="text")
    cat.manifest("SELECT sample_id FROM by_dataset.done", "done.manifest")
    write_numbers(numbers / "s9.arrow", 12, 13)
    cat.build(numbers)


def test_a_query_is_refused_if_it_reads_rows_that_lack_its_annotation(cat, unfinished):
    view = "CREATE VIEW good AS SELECT sample_id FROM samples WHERE score > 1"
    macro = "CREATE MACRO best() AS (SELECT max(score) FROM by_dataset.data)"
    assert cat.shell("-c", f"{view}; {macro}") == 0
    ids = "SELECT sample_id FROM"
    reading = [
        f"{ids} by_dataset.data WHERE SCORE > 1",
        f"{ids} (FROM samples) ORDER BY score",
        f"{ids} samples WHERE payload(sample_id, 'score') > 1",
        f"{ids} by_dataset.done WHERE n > best()",
        f"{ids} by_dataset.done WHERE n > (SELECT max(score) FROM by_dataset.data)",
        f"CREATE TEMP TABLE t AS {ids} samples WHERE score > 1; FROM t",
        "SELECT * EXCLUDE (text_hash) FROM by_dataset.data",
        "FROM good",
    ]
    sparing = [
        f"{ids} samples -- score",
        f"{ids} (FROM samples)",
        f"{ids} samples WHERE dataset = 'done' AND score > 1",
        f"{ids} by_dataset.data WHERE score > 1 AND shard_index < 3",
        f"{ids} m JOIN samples USING (sample_id) WHERE score > 1",
        f"{ids} by_dataset.data WHERE n < (SELECT max(score) FROM by_dataset.done)",
        "SELECT sample_id, n AS score FROM by_dataset.data",
        "SELECT * EXCLUDE (score, text_hash) FROM by_dataset.data",
    ]
    tables = {"m": "done.manifest"}
    found = {sql: refusal(cat.manifest, sql, "out", with_=tables) for sql in reading + sparing}
    message = (
        "The annotation 'score' is missing from 1 shard (2 rows) of 'data'. "
        "Run `catalog annotate data`, or pass --allow-incomplete."
    )
    assert found == dict.fromkeys(reading, message) | dict.fromkeys(sparing, "")
    assert "is missing" in refusal(cat.manifest, f"{reading[0]} AND text_hash > ''", "out")
    assert cat.manifest(reading[0], "out", allow_incomplete=True).rows == 10
    assert cat.query(reading[0]).num_rows == 10


def test_select_and_where_are_refused_on_an_unfinished_annotation(cat, unfinished):
    assert "1 shard" in refusal(cat.select, "m", rows=2, by="score")
    assert "1 shard" in refusal(cat.annotate, "data", hash="text", where="score > 1")
    assert not Path("m").exists()
    for rows in {"from_": "done"}, {"from_": "done.manifest"}, {"where": "dataset = 'done'"}:
        assert cat.select("m", rows=2, by="score", **rows).rows == 2


def test_a_dataset_that_could_have_the_annotation_and_has_none_is_refused(cat, numbers):
    cat.annotate("data", hash="text")
    cat.build(write_jsonl("other/0.jsonl", [{"k": 1}]).parent)
    sql = "SELECT sample_id FROM samples WHERE text_hash > ''"
    assert cat.manifest(sql, "m").rows == 12
    cat.build(write_numbers("alike/0.arrow", 20).parent)
    assert "reads it in 'alike', where it is NULL" in refusal(cat.manifest, sql, "m")
    assert cat.manifest(f"{sql} AND source = 'data'", "m").rows == 12
    joined = "SELECT a.sample_id FROM by_dataset.data a, samples b WHERE b.n = 20 AND {} > ''"
    assert cat.manifest(joined.format("a.text_hash"), "m").rows == 12
    assert "where it is NULL" in refusal(cat.manifest, joined.format("b.text_hash"), "m")


def test_a_selection_is_refused_when_what_it_reads_is_out_of_date(cat, numbers):
    def refused():
        return refusal(cat.select, "m", rows=1, from_="data", where="text_hash IS NOT NULL")

    write_jsonl("eval.jsonl", [{"q": "row 1"}])
    cat.build(write_numbers("a/0.arrow", 50).parent)
    cat.dedup("a", "data", on="text")
    cat.annotate("data", overlap="text", against="eval.jsonl", ngram=2)
    cat.annotate("data", hash="text", where="text_overlap = 0 AND dup_group = draw_key")
    assert refused() == ""
    write_jsonl("eval.jsonl", [{"q": "row 2"}])
    assert "what the annotation 'text_overlap' came from" in refused()
    cat.annotate("data", overlap="text", against="eval.jsonl", ngram=2)
    assert refused() == ""
    cat.build(write_numbers("a/1.arrow", 3).parent)
    assert "what the annotation 'dup' came from" in refused()
    run("annotate", "data", "a").ok()
    assert refused() == ""

    cat.dedup("data", on="text")
    cat.annotate("a")
    assert set(column(cat, "SELECT dup_size FROM by_dataset.data")) == {1}


def test_new_inputs_outdate_an_annotation_whose_where_reads_payload(cat, numbers):
    sql = "SELECT sample_id FROM samples WHERE copy IS NOT NULL"
    where = "payload(sample_id, 'text') = 'row 1'"
    cat.annotate("data", function=lambda batch: batch["n"], as_="x")
    cat.annotate("data", function=lambda batch: batch["x"], as_="copy", where=where)
    assert cat.manifest(sql, "m").rows == 1
    cat.annotate("data", function=lambda batch: batch["text"], as_="x")
    assert "what the annotation 'copy' came from" in refusal(cat.manifest, sql, "m")


def test_a_result_is_kept_when_the_machine_cannot_check_it(cat, numbers, monkeypatch):
    def no_memory(*_, **__):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    cat.annotate("data", hash="text")
    before = snapshot(f"{cat.path}.annotations")
    monkeypatch.setattr(ShardFile, "_check", no_memory)
    assert "memory" in refusal(cat.annotate, "data", hash="text")
    assert snapshot(f"{cat.path}.annotations") == before


def test_stored_embeddings_reach_sql_without_the_model(cat, numbers):
    Path("model.py").write_text(SCORER.replace("2 * n", "[float(n)] * 40"))
    cat.annotate("data", function="model.py:double")
    called()
    expected = [[float(n)] * 40 for n in range(12)]

    assert column(cat, "SELECT payload(sample_id, 'double') FROM samples ORDER BY n") == expected
    cat.build(name="data", index="double")
    cat.annotate("data")
    assert (values(cat), called()) == (expected, [])
