"""`--where`, a bare `annotate`, and the warning of shards that lack an annotation."""

from pathlib import Path

import pytest

from catalog import ShardcatError
from tests.support import column, rows_of, run, write_jsonl, write_numbers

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


def test_where_computes_only_its_rows_and_a_new_one_only_the_shards_that_differ(
    cat, numbers, caplog
):
    Path("scorer.py").write_text(SCORER)
    cat.annotate("data", function="scorer.py:double", where="n IN (5, 7) OR n >= 8")
    expected = [2 * n if n in (5, 7) or n >= 8 else None for n in range(12)]

    assert called() == [5, 7, 8, 9, 10, 11]
    assert values(cat) == [row.get("double") for row in rows_of(cat)] == expected
    assert caplog.text == ""
    cat.annotate("data", function="scorer.py:double")
    assert (called(), values(cat)) == (list(range(8)), list(range(0, 24, 2)))
    cat.annotate("data", function="scorer.py:double", where="payload(sample_id, 'text') = 'row 1'")
    assert (called(), values(cat)) == ([1], [None, 2, *[None] * 10])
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

    with pytest.raises(ShardcatError, match="cannot repeat 'same'"):
        cat.annotate("data")
    assert all(values(cat, "text_hash"))


def test_a_selection_says_which_rows_lack_its_annotation(cat, numbers, caplog):
    cat.annotate("data", function=lambda batch: batch["n"], as_="score")
    write_numbers(numbers / "s9.arrow", 12, 13)
    cat.build(numbers)
    cat.build(write_jsonl("other/0.jsonl", [{"n": 1}]).parent)

    def warnings(write, *arguments, **options):
        caplog.clear()
        write(*arguments, **options)
        return "NULL in 1 shard (2 rows) of 'data'" in caplog.text, "all of 'other'" in caplog.text

    assert warnings(cat.select, "m", rows=2, where="score > 1") == (True, True)
    assert warnings(cat.select, "m", rows=2, from_="data", by="score") == (True, False)
    assert warnings(cat.select, "n", rows=1, from_="m", where="score > 1") == (True, False)
    for rest, expected in ("by_dataset.data WHERE SCORE > 1", True), ("samples -- score", False):
        assert warnings(cat.manifest, f"SELECT sample_id FROM {rest}", "m") == (expected, False)


def test_a_selection_says_when_what_it_reads_is_out_of_date(cat, numbers, caplog):
    def warned():
        caplog.clear()
        cat.select("m", rows=1, from_="data", where="text_hash IS NOT NULL")
        return caplog.text

    write_jsonl("eval.jsonl", [{"q": "row 1"}])
    cat.build(write_numbers("a/0.arrow", 50).parent)
    cat.dedup("a", "data", on="text")
    cat.annotate("data", overlap="text", against="eval.jsonl", ngram=2)
    cat.annotate("data", hash="text", where="text_overlap = 0 AND dup_group = draw_key")
    assert warned() == ""
    write_jsonl("eval.jsonl", [{"q": "row 2"}])
    assert "what 'text_overlap' came from" in warned()
    cat.annotate("data", overlap="text", against="eval.jsonl", ngram=2)
    assert "what 'text_hash' came from" in warned()
    cat.build(write_numbers("a/1.arrow", 3).parent)
    assert "what 'dup', 'text_hash' came from" in warned()
    run("annotate", "data", "a").ok()
    assert warned() == ""

    cat.dedup("data", on="text")
    cat.annotate("a")
    assert set(column(cat, "SELECT dup_size FROM by_dataset.data")) == {1}


def test_stored_embeddings_reach_sql_without_the_model(cat, numbers):
    Path("model.py").write_text(SCORER.replace("2 * n", "[float(n)] * 40"))
    cat.annotate("data", function="model.py:double")
    called()
    expected = [[float(n)] * 40 for n in range(12)]

    assert column(cat, "SELECT payload(sample_id, 'double') FROM samples ORDER BY n") == expected
    cat.build(name="data", index="double")
    cat.annotate("data")
    assert (values(cat), called()) == (expected, [])
