"""A rerun computes the shards whose inputs have changed, and no others."""

import hashlib
import pickle
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from catalog import ShardcatError
from tests.support import column, dataset_of, rows_of, write_jsonl, write_npy
from tests.support.sharing import built_once


@built_once
def texts(cat):
    """Two shards, with a boolean sidecar `keep` and a numeric one, `score`."""
    for stem, pair in ("a", ["one", "two"]), ("b", ["three", "eleven"]):
        write_jsonl(f"data/{stem}.jsonl", [{"text": text} for text in pair])
        write_npy(f"keep/{stem}.npy", [True, False])
        write_npy(f"score/{stem}.npy", [1, 2])
    cat.build("data", sidecar={"keep": "keep", "score": "score"})


def change(cat, path, values):
    write_npy(path, values)
    cat.build(name="data")


def values(cat, name):
    in_sql = column(cat, f"SELECT {name} FROM samples ORDER BY dataset_row")
    assert in_sql == [row[name] for row in rows_of(cat)]
    return in_sql


def done(cat, function, name="m", **options):
    return cat.annotate("data", function=function, as_=name, **options).annotated


class Cut:
    def __init__(self, length):
        self.length, self.calls, self.model = length, 0, None

    def __call__(self, batch):
        self.calls, self.model = self.calls + 1, "loaded"
        return [text[: self.length] for text in batch["text"].to_pylist()]

    def method(self, batch):
        return self(batch)


@dataclass(slots=True)
class SlottedCut:
    length: int
    calls: int = 0
    model: str | None = None
    __call__ = Cut.__call__


def copy_of_clean(batch):
    return batch["clean"]


def negated(batch):
    return pc.invert(batch["keep"])


@pytest.mark.parametrize("workers", [1, 2])
def test_changed_sidecar_recomputes_its_shard_and_old_manifests_stay(cat, texts, workers):
    assert done(cat, negated, workers=workers) == 2
    before = dataset_of(cat)

    change(cat, "score/a.npy", [7, 8])
    assert done(cat, negated) == 0
    change(cat, "keep/b.npy", [False, False])
    assert [done(cat, negated), done(cat, negated)] == [1, 0]

    assert values(cat, "m") == [False, True, True, True]
    assert len(list(Path("catalog.duckdb.annotations").rglob("*.arrows"))) == 3
    change(cat, "keep/b.npy", [True, False])
    change(cat, "score/a.npy", [1, 2])
    assert done(cat, negated) == 1
    assert values(cat, "m") == [before[n]["m"] for n in range(4)] == [False, True, False, True]


def test_chain_recomputes_only_where_values_changed(cat, texts, caplog):
    def chain(length, **options):
        first = done(cat, Cut(length), "clean", **options)
        return first, done(cat, copy_of_clean, "copy")

    assert [chain(9), chain(9)] == [(2, 2), (0, 0)]
    assert "cannot repeat" not in caplog.text
    assert [chain(4), chain(4, redo=True), chain(1)] == [(2, 1), (2, 0), (2, 2)]

    assert "cannot repeat the annotation 'copy'" in caplog.text
    assert values(cat, "copy") == list("otte")


def test_input_that_arrives_late_is_a_change(cat, texts):
    def chain():
        return cat.annotate("data", hash="clean").annotated, done(cat, Cut(2), "clean")

    done(cat, Cut(2), "clean")
    write_jsonl("data/c.jsonl", [{"text": "last"}])
    write_npy("keep/c.npy", [True])
    change(cat, "score/c.npy", [3])

    assert [chain(), chain(), chain()] == [(3, 1), (0, 0), (0, 0)]
    assert values(cat, "clean_hash")[-1] == hashlib.sha256(b"la").hexdigest()


def test_type_follows_the_input(cat, texts):
    for source, expected in (lambda b: b["text"], "one"), (lambda b: b["score"], 1):
        done(cat, source, "source")
        done(cat, lambda batch: batch["source"])
        assert values(cat, "m")[0] == expected


@pytest.mark.parametrize(
    ("read", "after_other_change"),
    [
        (lambda b: b.column("score"), 0),
        (lambda b: b[b.schema.names.index("score")][: b.num_rows], 0),
        (lambda b: pa.Table.from_batches([b.select(["score"])])["score"], 0),
        (lambda b: b["score"] if isinstance(b, pa.RecordBatch) else None, 0),
        (lambda b: [row["score"] for row in b.to_pylist()], 1),
        (lambda b: b[:]["score"], 1),
        (lambda b: pa.table(b)["score"], 1),
        (lambda b: pa.Table.from_batches([b])["score"], 1),
        (lambda b: pc.take(b, list(range(len(b))))["score"], 1),
        (lambda b: pickle.loads(pickle.dumps(b))["score"], 1),
    ],
)
def test_ways_to_read_a_batch(cat, texts, read, after_other_change):
    done(cat, read)

    change(cat, "keep/a.npy", [False, False])
    assert done(cat, read) == after_other_change
    change(cat, "score/b.npy", [5, 6])
    assert done(cat, read) == 1
    assert values(cat, "m") == [1, 2, 5, 6]


def test_batch_of_a_shards_own_columns_is_not_wrapped(cat, numbers):
    def is_real(batch):
        return [type(batch) is pa.RecordBatch] * len(batch)

    for redo in (False, True):
        cat.annotate("data", function=is_real, as_="m", redo=redo)
        assert values(cat, "m") == [True] * 12


@pytest.mark.parametrize("how", ["closure", "global", "default", "tuple"])
def test_sweep_over_a_threshold(cat, texts, how):
    def above(least):
        class Range:
            def __init__(self):
                self.bounds = least, 9

            def __call__(self, batch):
                return [n > self.bounds[0] for n in batch["score"].to_pylist()]

        return {
            "closure": lambda b: [n > least for n in b["score"].to_pylist()],
            "global": eval("lambda b: [n > t for n in b['score'].to_pylist()]", {"t": least}),
            "default": lambda b, t=least: [n > t for n in b["score"].to_pylist()],
            "tuple": Range(),
        }[how]

    assert [done(cat, above(least)) for least in (0, 0, 1)] == [2, 0, 2]
    assert values(cat, "m") == [False, True] * 2


def test_functions_of_whole_batches_settle(cat, texts):
    def total(batch):
        return [sum(v for v in row.values() if type(v) is int) for row in batch.to_pylist()]

    def both():
        return done(cat, total, "first"), done(cat, total, "second")

    assert [both(), both()] == [(2, 2), (0, 0)]
    change(cat, "score/a.npy", [5, 6])
    assert [both(), both()] == [(1, 1), (0, 0)]


def test_uncommitted_result_is_used_only_with_the_same_inputs(cat, texts):
    calls = []

    def copy(batch):
        calls.append(batch["text"][0].as_py())
        return batch["score"]

    shutil.copy("catalog.duckdb", "before")
    done(cat, copy)
    shutil.copy("before", "catalog.duckdb")
    change(cat, "score/b.npy", [5, 6])
    done(cat, copy)

    assert (calls, values(cat, "m")) == (["one", "three", "three"], [1, 2, 5, 6])
    change(cat, "score/a.npy", [3, 4])
    assert done(cat, copy) == 1


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [(Cut, lambda c: c), (Cut, partial), (Cut, lambda c: c.method), (SlottedCut, lambda c: c)],
)
def test_attributes_count_as_the_user_set_them(cat, texts, kind, wrap):
    cut = kind(3)

    assert [done(cat, wrap(one)) for one in (cut, cut, kind(3))] == [2, 0, 0]
    assert cut.calls == 2
    cut.length = 1
    assert [done(cat, wrap(one)) for one in (cut, cut, kind(1))] == [2, 0, 0]
    assert values(cat, "m") == list("otte")


def test_object_that_failed_goes_on_where_it_stopped(cat, texts):
    class Flaky(Cut):
        def __call__(self, batch):
            result = super().__call__(batch)
            assert self.calls != 2
            return result

    flaky = Flaky(2)
    with pytest.raises(ShardcatError, match="AssertionError"):
        done(cat, flaky)

    assert done(cat, flaky) == 1


def test_attributes_are_not_stored_or_shown(cat, texts, caplog):
    for key in "first-secret", "second-secret":
        cut = Cut(2)
        cut.key = key
        assert done(cat, cut) == 2

    assert "Replacing" in caplog.text
    assert "secret" not in caplog.text + str(column(cat, "SELECT recipe FROM _index.files"))
