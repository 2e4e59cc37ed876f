"""`--skip-bad-rows`: a bad row costs that row, and every command goes on without it."""

import gzip
import json
import tarfile
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from catalog import Catalog, ShardcatError
from loaders import Loader
from tests.support import (
    EVERYTHING,
    column,
    dataset_of,
    fetch,
    rows_of,
    run,
    write_bytes,
    write_jsonl,
    write_npy,
)

GOOD = [1, 2, 4]
TEXTS = [f"t{row}" for row in GOOD]
JSONL = b'{"text": \n{"text": "t1"}\n{"text": "t2"}\n\n{"text": "\xff"}\n{"text": "t4"}\n{"te'
FILES = {
    "a.jsonl": JSONL,
    "a.jsonl.gz": JSONL,
    "a.tsv": b"text\tn\nt0\nt1\t1\nt2\t2\n\nt\xff\t3\nt4\t4\nt5\t5\t5\n",
    "quoted.tsv.zst": b'"text"\t"n"\nt0\nt1\t"1\n1"\n"t2"\t2\n"t"3\t3\nt4\t4\nt5\t"5',
    "a.csv": b'text,n\n"t"0,0\nt1,1\nt2,2\n\nt\xff,3\nt4,4\nt5,five,5\n',
    "a.txt": b"\xff\nt1\nt2\nt\xe9\nt4\n\xc3",
}


def build(cat, name="a.jsonl", **options):
    path = write_bytes(f"data/{name}", FILES[name])
    format = "lines" if name.endswith(".txt") else None
    return cat.build(path.parent, format=format, skip_bad_rows=True, **options)


@pytest.mark.parametrize("name", FILES)
def test_the_other_rows_keep_their_places(cat, name):
    write_npy("scores/" + name.partition(".")[0] + ".npy", np.arange(6) * 10)
    report = build(cat, name, sidecar={"tokens": "scores"})

    assert (report.rows, report.tokens) == (3, 70)
    assert fetch(cat, "SELECT dataset, shard, row_idx FROM bad_rows") == [
        ("data", name, row) for row in (0, 3, 5)
    ]
    assert all(f"{name} line " in error for error in column(cat, "SELECT error FROM bad_rows"))
    for view in ("datasets", "shards"):
        assert fetch(cat, f"SELECT rows, tokens FROM {view}") == [(3, 70)]
    expected = [(row, f"t{row}", 10 * row) for row in GOOD]
    assert fetch(cat, "SELECT row_idx, text, tokens FROM samples ORDER BY 1") == expected
    assert [(row["text"], row["tokens"]) for row in rows_of(cat)] == [e[1:] for e in expected]
    verified = cat.verify(deep=True)
    assert (verified.problems, verified.rows) == ([], 3)

    cat.export(cat.manifest(EVERYTHING, "m"), "out", as_="mirror")
    mirror = Catalog("mirror.duckdb")
    format = column(cat, "SELECT format FROM shards")[0]
    mirror.build("out/data", format=format, sidecar={"tokens": "out/scores"})
    assert rows_of(mirror) == rows_of(cat)


@pytest.mark.parametrize("name", FILES)
def test_without_the_option_the_refusal_names_it(cat, name):
    path = write_bytes(f"data/{name}", FILES[name])
    with pytest.raises(ShardcatError, match=rf"{name} line [12] .*--skip-bad-rows"):
        cat.build(path, format="lines" if name.endswith(".txt") else None)


def test_a_bad_row_decides_no_type(cat):
    build(cat, "a.csv")
    assert column(cat, "SELECT n FROM samples ORDER BY n") == GOOD


@pytest.mark.parametrize(("suffix", "gap"), [("tsv", "\t"), ("csv", ",")])
def test_bad_base64_far_into_a_file(cat, suffix, gap):
    lines = (f"{row}{gap}{'!' if row == 9000 else 'QUJD' * 130}\n" for row in range(9002))
    write_bytes(f"data/a.{suffix}", "".join([f"n{gap}blob\n", *lines]).encode())
    cat.build("data", base64=["blob"], index="blob", skip_bad_rows=True)
    assert column(cat, "SELECT row_idx FROM bad_rows") == [9000]
    assert [int(r["n"]) for r in rows_of(cat, f"{EVERYTHING} WHERE row_idx > 8998")] == [8999, 9001]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_annotations_see_and_fill_only_good_rows(cat, name):
    build(cat, name)
    seen = []

    def shout(batch):
        seen.extend(batch["text"].to_pylist())
        return [text.upper() for text in batch["text"].to_pylist()]

    cat.annotate("data", function=shout, as_="loud", batch_size=1, workers=1)
    cat.annotate("data", hash="loud")

    assert seen == TEXTS
    assert column(cat, "SELECT loud FROM samples ORDER BY row_idx") == ["T1", "T2", "T4"]
    assert column(cat, "SELECT count(DISTINCT loud_hash) FROM samples") == [3]
    assert [row["loud"] for row in rows_of(cat)] == ["T1", "T2", "T4"]
    assert cat.verify(deep=True).ok


def test_every_export_and_order_has_the_good_rows(cat):
    build(cat, "a.jsonl.gz")
    manifest = cat.manifest(EVERYTHING, "m")
    for kind in ("indices", "mirror", "parquet", "arrow", "webdataset"):
        cat.export(manifest, kind, as_=kind)

    assert np.load("indices/indices/a.npy").tolist() == GOOD
    lines = gzip.decompress(Path("mirror/data/a.jsonl.gz").read_bytes()).splitlines()
    assert [json.loads(line)["text"] for line in lines] == TEXTS
    assert pq.read_table("parquet")["text"].to_pylist() == TEXTS
    assert pa.ipc.open_file(next(Path("arrow").glob("p*"))).read_all()["text"].to_pylist() == TEXTS
    with tarfile.open(next(Path("webdataset").glob("p*"))) as tar:
        assert [tar.extractfile(member).read().decode() for member in tar] == TEXTS
    assert cat.verify(manifest, deep=True).rows == 3
    for shuffle in (True, False):
        [batch] = Loader(dataset_of(cat), 3, shuffle=shuffle)
        assert sorted(batch["text"]) == TEXTS
    assert cat.select("s", rows=6, shortfall="keep").rows == 3


def test_a_manifest_cannot_name_a_bad_row(cat):
    build(cat, "a.csv")
    with pytest.raises(ShardcatError, match="bad"):
        cat.manifest("SELECT sample_id + 1 AS sample_id FROM samples", "m")


def test_a_sidecar_added_later_pairs_by_the_files_rows(cat):
    build(cat)
    write_jsonl("extra/a.jsonl", [{"score": row} for row in range(6)])
    cat.build("data", sidecar={"score": "extra"})
    assert column(cat, "SELECT score FROM samples ORDER BY row_idx") == GOOD
    assert len(cat.query("FROM bad_rows")) == 3


def test_the_list_follows_rebuilds_repairs_and_drops(cat):
    build(cat)
    write_bytes("data/b.jsonl", b'{"text": "b"}\n?\n')
    built = run("build", "data")
    assert "4 bad rows" in built.ok() + built.stderr
    cat.build("data", payload=["text"])
    assert column(cat, "SELECT row_idx FROM bad_rows") == [0, 3, 5, 1]
    assert [row["text"] for row in rows_of(cat)] == [*TEXTS, "b"]

    write_jsonl("data/a.jsonl", [{"text": f"t{row}"} for row in range(6)])
    assert cat.build("data").rows == len(rows_of(cat)) == 7
    assert fetch(cat, "SELECT shard, row_idx FROM bad_rows") == [("b.jsonl", 1)]
    cat.drop("data")
    assert column(cat, "SELECT count(*) FROM _index.bad_rows") == [0]


def test_damage_that_hides_rows_still_fails_its_shard(cat):
    write_bytes("data/good.jsonl", b"{}")
    paths = [
        write_bytes("data/none.jsonl", b"one\ntwo\n"),
        write_bytes("data/open.csv", b'a,b\n1,"x\n2,y\n3,z\n'),
        write_bytes("data/open2.tsv", b'"a"\t"b"\n1\t"x\n2\ty\n3\t"z"\n'),
        write_bytes("data/cut.json", b'{\n "a": [\n  1,\n  2\n'),
    ]
    bad = cat.build("data/good.jsonl", paths, skip_bad=True, skip_bad_rows=True).bad
    assert bad.keys() == {path.name for path in paths}


def test_a_users_own_view_of_that_name_stays(cat):
    with duckdb.connect(cat.path) as connection:
        connection.execute("CREATE VIEW bad_rows AS SELECT 'mine' AS whose")
    report = build(cat)
    assert fetch(cat, "FROM bad_rows") == [("mine",)]
    assert column(cat, "SELECT rows FROM datasets") == [3]
    assert ("left out", "3 bad rows, in the table _index.bad_rows") in report.understood


def test_a_log_line_at_the_top_is_one_bad_row(cat):
    write_bytes("s.jsonl", b'[INFO] start\n{"n": 1}\n{"n": 2}\n')
    cat.build("s.jsonl", skip_bad_rows=True)
    assert rows_of(cat) == [{"n": 1}, {"n": 2}]
