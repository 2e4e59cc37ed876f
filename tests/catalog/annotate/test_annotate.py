"""New columns: their values in SQL and in rows, and what a rerun does."""

import hashlib
import os
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pytest
import torch

from catalog import ShardcatError
from tests.support import (
    column,
    dataset_of,
    fetch,
    image_bytes,
    pixels,
    read_all,
    rows_of,
    run,
    write_arrow,
    write_bytes,
    write_jsonl,
    write_npy,
    write_parquet,
    write_tar,
)

GPT2 = "openai-community/gpt2"


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def values(cat, name):
    return column(cat, f"SELECT {name} FROM samples ORDER BY dataset, dataset_row")


def times(batch, factor):
    return pc.multiply(batch["n"], factor)


def test_token_counts_of_gpt2(cat):
    tokenizers = pytest.importorskip("tokenizers")
    try:
        tokenizers.Tokenizer.from_pretrained(GPT2).save("gpt2.json")
    except Exception as error:
        pytest.skip(f"{GPT2} cannot be fetched: {error}")
    texts = ["Hello world", "", None, "The quick brown fox jumps over the lazy dog.", " a" * 3000]
    write_parquet("data/a.parquet", {"text": texts})
    cat.build("data")

    run("annotate", "data", "--count-tokens", "text", "--tokenizer", "gpt2.json").ok()

    counts = [2, 0, None, 10, 3000]
    assert values(cat, "tokens") == [row["tokens"] for row in rows_of(cat)] == counts
    assert column(cat, "SELECT tokens FROM datasets") == [3012]


def test_hash_is_the_same_from_every_text_format(cat):
    rows = [{"txt": "é one"}, {"txt": "two"}, {"txt": "three"}]
    write_parquet("data/a.parquet", rows, row_group_size=2)
    write_arrow("data/b.arrow", rows, batch_rows=1, compression="zstd")
    write_jsonl("data/c.jsonl", rows)
    write_jsonl("data/d.jsonl.zst", rows)
    write_tar("data/e.tar", {f"{n}.txt": row["txt"] for n, row in enumerate(rows)})
    write_bytes("data/f.tsv", "txt\tn\né one\t1\ntwo\t2\nthree\t3\n".encode())
    write_bytes("data/g.csv", "txt,n\né one,1\ntwo,2\nthree,3\n".encode())
    write_parquet("data/h.parquet", {"n": [1, 2, 3]}, row_group_size=1)
    write_arrow("data/i.arrow", {"n": [1, 2, 3]}, batch_rows=1)
    write_jsonl("data/j.jsonl", [])
    cat.build(sorted(Path("data").iterdir()))

    cat.annotate("data", hash="txt", batch_size=2)

    digests = [hashlib.sha256(row["txt"].encode()).hexdigest() for row in rows]
    assert values(cat, "txt_hash") == digests * 7 + [None] * 6


def test_function_reads_arrays_and_tensors(cat):
    grid = np.arange(12).reshape(3, 4)
    write_npy("data/a.npy", grid)
    torch.save(torch.from_numpy(grid), "data/b.pt")
    write_tar("data/c.tar", {f"{n}.x.npy": row for n, row in enumerate(grid)})
    write_bytes("flat/a.bin", grid.astype("uint16").tobytes())
    cat.build(sorted(Path("data").iterdir()), columns="x.npy")
    cat.build("flat", dtype="uint16", window=4, columns="x.npy")

    for name in ("data", "flat"):
        cat.annotate(name, function=lambda b: list(map(sum, b["x.npy"].to_pylist())), as_="total")

    assert values(cat, "total") == [6, 22, 38] * 4


@pytest.mark.parametrize("layout", ["tar", "folder", "parquet"])
def test_image_info(cat, layout):
    good = image_bytes(pixels(height=60, width=80), "JPEG")
    images = [good, good[: len(good) // 2]]
    name = "jpg" if layout == "tar" else "image"
    if layout == "tar":
        write_tar("data/a.tar", {f"{n}.jpg": image for n, image in enumerate(images)})
    elif layout == "parquet":
        write_parquet("data/a.parquet", [{"image": {"bytes": i, "path": None}} for i in images])
    else:
        for n, image in enumerate(images):
            write_bytes(f"data/cats/{n}.jpg", image)
    cat.build("data")

    cat.annotate("data", image_info=name, as_="i")

    sql = "SELECT i_width, i_height, i_valid FROM samples ORDER BY row_idx"
    assert fetch(cat, sql) == [(80, 60, True), (None, None, False)]


def test_join_by_key(cat, numbers):
    write_bytes("labels.csv", b"id,label\n5,five\n0,zero\n77,none\n")

    outcome = run("annotate", "data", "--join", "labels.csv", "--on", "n=id")

    assert "10 rows" in outcome.stderr
    assert values(cat, "label") == ["zero", *[None] * 4, "five", *[None] * 6]
    write_bytes("labels.csv", b"id,label\n1,one\n1,uno\n")
    assert (
        "rows 1 and 2" in run("annotate", "data", "--join", "labels.csv", "--on", "n=id").failed()
    )
    write_bytes("labels.csv", b"id,label\n1,one\n")
    cat.annotate("data", join="labels.csv", on="n=id")
    assert [row["label"] for row in rows_of(cat)] == [None, "one", *[None] * 10]


SCORERS = """
import os
from scorer_weights import OFFSET

def plain(batch):
    return {"plain": [n + OFFSET for n in batch["n"].to_pylist()]}

class Model:
    def __init__(self):
        with open("made", "a") as file:
            print(os.getpid(), file=file)

    def __call__(self, batch):
        return {"score": [n if n < 6 else n / 2 for n in batch["n"].to_pylist()]}
"""


def test_functions_and_classes_by_name_in_parallel_and_serial(cat, numbers):
    write_bytes("code/scorer_models.py", SCORERS.encode())
    write_bytes("code/scorer_weights.py", b"OFFSET = 100")

    cat.annotate("data", function="code/scorer_models.py:Model", as_="a", batch_size=2, workers=1)
    assert Path("made").read_text().split() == [str(os.getpid())]
    cat.annotate("data", function="code/scorer_models.py:Model", as_="b", batch_size=2, workers=2)
    run("annotate", "data", "--function", "scorer_models:plain").ok()

    makers = Path("made").read_text().split()
    assert len(set(makers)) == len(makers) > 1
    scores = [n if n < 6 else n / 2 for n in range(12)]
    assert values(cat, "a") == values(cat, "b") == [row["b"] for row in rows_of(cat)] == scores
    assert values(cat, "plain") == list(range(100, 112))


def test_embeddings_and_per_token_results_reach_rows(cat, numbers):
    def model(batch):
        n = batch["n"].to_pylist()
        return {
            "embedding": torch.tensor(n, dtype=torch.float16)[:, None].expand(-1, 3),
            "logprobs": [-torch.arange(k * 50, dtype=torch.float32) for k in n],
            "padded": np.ones((len(n), max(n) + 1), np.int32),
        }

    cat.annotate("data", function=model, batch_size=3)

    row = read_all(dataset_of(cat))[5]
    assert torch.equal(row["embedding"], torch.full((3,), 5, dtype=torch.float16))
    assert torch.equal(row["logprobs"], -torch.arange(250, dtype=torch.float32))
    assert row["padded"].tolist() == [1] * 7
    assert (row["embedding"].dtype, row["logprobs"].dtype) == (torch.float16, torch.float32)
    assert values(cat, "logprobs_length") == [50 * n for n in range(12)]


def test_blank_batches_do_not_change_a_dtype(cat, numbers):
    def model(batch):
        if batch["n"][0].as_py() % 4 == 0:
            return {"fixed": [None], "ragged": [[]]}
        return {"fixed": np.ones((1, 4), "float16"), "ragged": [torch.ones(3).half()]}

    cat.annotate("data", function=model, batch_size=1)

    blank, full, *_ = read_all(dataset_of(cat))
    assert (blank["fixed"], blank["ragged"].tolist()) == (None, [])
    assert full["fixed"].dtype == full["ragged"].dtype == torch.float16


def test_rerun_after_a_failure_does_only_the_rest(cat, numbers):
    seen, broken = [], write_bytes("broken", b"")

    def fragile(batch):
        seen.append(first := batch["n"][0].as_py())
        return {"m": [1 // (first != 8 or not broken.exists())] * len(batch)}

    with pytest.raises(ShardcatError, match=r"s2.arrow rows 0 to 3.*ZeroDivisionError"):
        cat.annotate("data", function=fragile)
    assert values(cat, "m") == [1] * 8 + [None] * 4
    broken.unlink()

    report = cat.annotate("data", function=fragile)

    assert (report.annotated, report.already, seen) == (1, 2, [0, 4, 8, 8])
    lost, cut, _ = sorted(Path("catalog.duckdb.annotations").rglob("*.arrows"))
    lost.unlink()
    os.truncate(cut, 20)
    assert cat.annotate("data", function=fragile).annotated == 2
    assert [row["m"] for row in rows_of(cat)] == [1] * 12


def test_old_manifests_keep_their_values_when_an_annotation_is_replaced(cat, numbers):
    factor, datasets = torch.tensor(2), []
    for function, redo in (
        (partial(times, factor=10), False),
        (partial(times, factor=100), False),
        (lambda batch: times(batch, factor.item()), False),
        (lambda batch: times(batch, factor.item()), True),
    ):
        factor.add_(1)
        cat.annotate("data", function=function, as_="m", redo=redo)
        datasets.append(dataset_of(cat))

    assert [dataset[11]["m"] for dataset in datasets] == [110, 1100, 55, 66]
    assert values(cat, "m")[11] == 66


def test_lambdas_are_told_apart_by_their_code(cat, numbers):
    def annotated(source):
        return cat.annotate("data", function=eval(source), as_="m").annotated

    source = "lambda batch: [{}(n, 5) for n in batch['n'].to_pylist()]"
    assert [annotated(source.format(name)) for name in ("min", "min", "max")] == [3, 0, 3]


def test_index_option_applies_to_a_redone_annotation(cat, numbers):
    def caption(batch):
        return {"caption": ["x" * 5000] * len(batch)}

    cat.annotate("data", function=caption)
    assert "--redo" in run("build", "data", "--index", "caption").stderr
    cat.annotate("data", function=caption, redo=True)
    assert values(cat, "caption") == ["x" * 5000] * 12


def test_dataset_built_from_sidecars_alone(cat):
    write_jsonl("data/a.jsonl.zst", [{"text": "one"}, {"text": "three"}])
    write_npy("counts/a.npy", [1, 2])
    cat.build("data", sidecar={"tokens": "counts"}, sidecars_only=True)

    cat.annotate("data", hash="text")
    cat.annotate("data", function=lambda b: pc.add(pc.utf8_length(b["text"]), b["tokens"]), as_="m")

    assert column(cat, "SELECT m FROM samples WHERE text_hash = sha256('three')") == [7]
    assert [(row["text"], row["m"]) for row in rows_of(cat)] == [("one", 4), ("three", 7)]
    assert "Did you mean 'text'" in run("annotate", "data", "--hash", "txet").failed()


def test_mistakes_are_named_and_leave_no_column(cat, numbers):
    lock = threading.Lock()
    for options, message in (
        ({"function": lambda batch: {"m": [1]}}, "1 values of 'm' for 4 rows"),
        ({"function": lambda batch: None}, "returned NoneType"),
        ({"function": lambda batch: {"m": [1, lock, 2, 3]}}, "not a column of one type"),
        ({"function": lambda batch: {"n": batch["n"]}}, "already has a column 'n'"),
        ({"function": lambda batch: lock, "workers": 2}, "--workers 1"),
        ({"function": "no_such_module:f"}, "Cannot import"),
        ({"hash": "txet"}, "Did you mean 'text'"),
        ({"image_info": "text"}, "encoded image"),
        ({}, "Give one of"),
        ({"hash": "text", "image_info": "text"}, "Give one of"),
        ({"count_tokens": "text"}, "--count-tokens and --tokenizer go together"),
        ({"hash": "text", "on": "n"}, "--on does not go with --hash"),
        ({"hash": "text", "as_": "n"}, "already has a column 'n'"),
        ({"function": "scorer"}, "Give MODULE:NAME"),
    ):
        with pytest.raises(ShardcatError, match=message):
            cat.annotate("data", **options)
    assert rows_of(cat)[0] == {"n": 0, "text": "row 0"}


def test_a_text_key_that_a_batch_lacks_is_still_text(cat):
    write_jsonl("data/a.jsonl", [{"n": 0}, {"n": 1}, {"n": 2, "licence": "cc-by"}])
    cat.build("data")

    def is_open(batch):
        return {"is_open": pc.starts_with(batch["licence"], "cc")}

    cat.annotate("data", function=is_open, batch_size=2)
    assert column(cat, "SELECT is_open FROM by_dataset.data ORDER BY n") == [None, None, True]
