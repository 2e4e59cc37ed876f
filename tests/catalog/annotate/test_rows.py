"""Only rows with new inputs are computed, and an update keeps all annotations in step."""

import hashlib
from datetime import date
from pathlib import Path

import pyarrow as pa
import pytest

from catalog import ShardcatError
from catalog.annotate.row_digests import row_digests
from loaders.arrays.as_written import as_written
from tests.support import column, image_bytes, pixels, rows_of, run, write_bytes, write_jsonl


def noted(values):
    with open("seen", "a") as file:
        print(*values, file=file)
    return values


def seen():
    text = Path("seen").read_text()
    Path("seen").write_text("")
    return text.split()


def upper(batch):
    return [text.upper() for text in noted(batch["text"].to_pylist())]


def with_id(batch):
    return [f"{t}{at}" for t, at in zip(upper(batch), batch["sample_id"].to_pylist(), strict=True)]


def write(cat, *texts, shard=0):
    write_jsonl(f"d/{shard}.jsonl", [{"text": text} for text in texts])
    cat.build("d")


def values(cat, name="m"):
    in_sql = column(cat, f"SELECT {name} FROM samples ORDER BY dataset_row")
    assert in_sql == [row.get(name) for row in rows_of(cat)]
    return in_sql


def test_a_new_where_keeps_earlier_rows_and_updates_keep_them_current(cat):
    write(cat, "a", "b", "c")
    for text in "aba":
        cat.annotate("d", function=upper, as_="m", where=f"text = '{text}' -- one")
    assert (seen(), values(cat)) == (["a", "b"], ["A", "B", None])
    write(cat, "b", "d", shard=1)
    cat.annotate("d", function=upper, as_="m", where="text = 'c'")
    assert (seen(), values(cat)) == (["c", "b"], ["A", "B", "C", "B", None])
    cat.annotate("d", function=upper, as_="m", where="text = 'd'", redo=True)
    assert values(cat) == [None] * 4 + ["D"]


def test_a_where_after_all_rows_keeps_those_and_narrows_new_shards(cat):
    write(cat, "a")
    cat.annotate("d", function=upper, as_="m")
    write(cat, "b", "c", shard=1)
    cat.annotate("d", function=upper, as_="m", where="text = 'c'")
    assert (seen(), values(cat)) == (["a", "c"], ["A", None, "C"])


@pytest.mark.parametrize(("inputs", "trial", "others"), [("text", 0, []), (None, 8, ["other"])])
def test_a_rewritten_shard_keeps_its_rows_results(cat, inputs, trial, others):
    if others:  # A build that keeps no shard starts the dataset over.
        write(cat, *others, shard=1)
    texts = [f"t{n}" for n in range(100)]
    for rows in texts, ["first", *texts[:50], "middle", *texts[51:]]:
        write(cat, *rows)
        cat.annotate("d", function=upper, as_="m", inputs=inputs, batch_size=32)
        calls = seen()
    assert len(calls) == 2 + trial
    assert values(cat) == list(map(str.upper, rows + others))


@pytest.mark.parametrize("inputs", ["text,sample_id", None])
def test_results_that_come_from_ids_do_not_outlast_them(cat, inputs):
    texts = [f"t{n}" for n in range(20)]
    for rows in texts, [*texts, "last"]:
        write(cat, *rows)
        cat.annotate("d", function=with_id, as_="m", inputs=inputs)
    assert column(cat, "SELECT m = upper(text) || sample_id FROM samples") == [True] * 21


def test_a_picture_that_joins_a_folder_is_the_only_one_computed(cat):
    def size(batch):
        assert type(batch) is pa.RecordBatch and batch.schema.names == ["image"]
        return noted([len(str(image)) for image in batch["image"].to_pylist()])

    for names in "bcd", "a":
        for name in names:
            write_bytes(f"d/cats/{name}.png", image_bytes(pixels(height=ord(name)), "PNG"))
        cat.build("d")
        cat.annotate("d", function=size, as_="m", inputs=["image"])
    *earlier, new = map(int, seen())
    assert column(cat, "SELECT m FROM samples ORDER BY path") == [new, *earlier]


@pytest.mark.parametrize("damaged", ["*.arrows", "*.digests"])
def test_damaged_files_are_not_reused(cat, damaged):
    write(cat, "abcdefgh")
    cat.annotate("d", function=upper, as_="m", inputs="text")
    (file,) = Path("catalog.duckdb.annotations").rglob(damaged)
    file.write_bytes(file.read_bytes().replace(b"ABCD", b"XBCD").replace(b'"result', b"?result"))
    write(cat, "abcdefgh", "i")
    cat.annotate("d", function=upper, as_="m", inputs="text")
    assert values(cat) == ["ABCDEFGH", "I"]


def test_dependents_follow_in_the_rows_that_changed(cat, caplog):
    code = "def f(b):\n print(*b['label'].to_pylist(), file=open('seen', 'a'))\n return b['label']"
    Path("copier.py").write_text(code)
    write(cat, "a", "b", "c")
    write_bytes("labels.csv", b"text,label\na,x\nb,y\nc,z\n")
    cat.annotate("d", join="labels.csv", on="text")
    cat.annotate("d", function="copier.py:f", as_="m")
    cat.annotate("d", hash="m")
    cat.annotate("d", function=lambda batch: batch["m"], as_="own")
    write_bytes("labels.csv", b"text,label\na,x\nb,new\nc,z\n")

    assert cat.annotate("d", join="labels.csv", on="text").followed == ["m", "m_hash"]
    assert (seen(), values(cat)) == (["x", "y", "z", "new"], ["x", "new", "z"])
    assert values(cat, "m_hash")[1] == hashlib.sha256(b"new").hexdigest()
    assert "cannot repeat the annotation 'own'" in caplog.text
    with pytest.raises(ShardcatError, match="what the annotation 'own' came from"):
        cat.manifest("SELECT sample_id, own FROM samples", "out")


def test_a_taken_name_needs_redo(cat, numbers):
    cat.annotate("data", hash="text", as_="m")
    before = values(cat)
    for other in {"hash": "n"}, {"function": upper}:
        with pytest.raises(ShardcatError, match=r"sha256 of text.*--redo"):
            cat.annotate("data", as_="m", **other)
    assert values(cat) == before
    cat.annotate("data", function=upper, as_="m", redo=True)
    assert values(cat)[0] == "ROW 0"


def test_one_annotation_that_fails_holds_up_only_its_readers(cat):
    write(cat, "a")
    labels = write_bytes("labels.csv", b"text,label\na,x\n")
    cat.annotate("d", join=labels, on="text")
    cat.annotate("d", hash="label")
    cat.annotate("d", hash="text")
    labels.unlink()
    write(cat, "b", shard=1)
    message = run("annotate", "d").failed()
    assert "labels.csv" in message and "'label_hash' must wait" in message
    assert all(values(cat, "text_hash"))


@pytest.mark.parametrize(
    "values",
    [
        pa.array(["", "a", None, "ab"]),
        pa.array(["", "a", None, "ab"], pa.string_view()),
        pa.array(["", "a", None, "ab"]).dictionary_encode(),
        pa.array([0.0, -0.0, None, 1.5]),
        pa.array([True, None, False]),
        pa.array([date(2020, 1, 1), None, date(2020, 1, 2)]),
        pa.array([[], None, [None], [0], [0, 1], [1, 0]]),
        pa.array([[["a"], []], [[], ["a"]], None, [["a", ""]]]),
        pa.array([[1, 2], None, [2, 1]], pa.list_(pa.int8(), 2)),
        pa.array([{"a": 1, "b": None}, None, {"a": None, "b": 1}]),
        as_written([{"a": 1}, {"a": 1.0}, {"a": 1, "b": None}, None]),
    ],
)
def test_digests_tell_values_apart_in_any_batch(values):
    digests = row_digests(values).tolist()
    assert len(set(digests)) == len(values)
    assert digests == [row_digests(values[at : at + 1])[0] for at in range(len(values))]
