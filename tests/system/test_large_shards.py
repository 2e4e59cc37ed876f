"""Workers share one large shard, and all that comes of it is what one worker gives."""

import json
import os
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from catalog import Catalog
from catalog.build import in_threads
from catalog.jobs import pool
from loaders import ShardcatError
from loaders.formats import parquet
from loaders.formats.text import jsonl, lines
from tests.support import (
    column,
    fetch,
    rows_of,
    write_arrow,
    write_bytes,
    write_jsonl,
    write_npy,
    write_parquet,
    write_tar,
)

ROWS = 600


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(pool, "_RANGE_BYTES", 1000)
    monkeypatch.setattr(lines, "_BLOCK_BYTES", 9000)
    monkeypatch.setattr(jsonl, "_WORTH_ARROW", 0)
    monkeypatch.setattr(jsonl, "_MARK_BYTES", 30_000)
    monkeypatch.setattr(parquet, "_PIECE_BYTES", 40_000)
    monkeypatch.setattr(parquet, "_BATCH_BYTES", 9000)
    monkeypatch.setattr(in_threads, "_AHEAD_BYTES", 20_000)


@pytest.fixture
def shared(monkeypatch):
    """How many tasks the teams have had, and how many parts their threads have started."""
    tasks, each, start = [], pool.Team.map, in_threads.InThreads._start

    def counted(team, function, some, *more):
        return each(team, function, (tasks.append(1) or task for task in some), *more)

    monkeypatch.setattr(pool.Team, "map", counted)
    monkeypatch.setattr(in_threads.InThreads, "_start", lambda *a: tasks.append(1) or start(*a))
    return tasks


def texts():
    draw = random.Random(0)
    words = [f"w{n}é" for n in range(500)]
    found = [" ".join(draw.choices(words, k=draw.randint(50, 90))) for _ in range(ROWS)]
    return [found[n - 400] if n % 50 == 0 and n >= 400 else text for n, text in enumerate(found)]


def regular():
    late = (None if n < 300 else "x" * 900 for n in range(ROWS))
    ids = ([n] * (n % 7) for n in range(ROWS))
    columns = zip(range(ROWS), texts(), late, ids, strict=True)
    return [dict(zip(("n", "text", "late", "input_ids"), row, strict=True)) for row in columns]


def drifting():
    """Types widen, keys come and go, and markers give way to numbers."""
    rows = regular()
    for n, row in enumerate(rows):
        row |= {
            "score": "n/a" if n < 200 else n if n < 400 else n / 4,
            "big": 2**60 if n == 500 else 0.5,
        }
        row |= {f"rare{n}": n} if n % 170 == 0 else {}
        row |= {"meta": {"a": n} if n < 350 else {"b": [n]}}
    return rows


def as_lines(rows, end="\n", start=""):
    return (
        start + "".join(json.dumps(row) + end * (1 + (row["n"] % 9 == 0)) for row in rows)
    ).encode()


WRITERS = {
    "a.jsonl": lambda path: write_jsonl(path, drifting()),
    "windows.jsonl": lambda path: write_bytes(path, as_lines(drifting(), "\r\n", "\ufeff")),
    "mac.jsonl": lambda path: write_bytes(path, as_lines(drifting(), "\r")),
    "a.jsonl.gz": lambda path: write_jsonl(path, drifting()),
    "document.json": lambda path: write_bytes(path, json.dumps(regular(), indent=1).encode()),
    "groups.parquet": lambda path: write_parquet(path, regular(), row_group_size=37),
    "two.parquet": lambda path: write_parquet(path, regular(), row_group_size=400),
    "a.arrow": lambda path: write_arrow(path, regular(), batch_rows=70),
    "a.tar": lambda path: write_tar(path, {f"{n}.text": t.encode() for n, t in enumerate(texts())}),
    "a.csv": lambda path: write_bytes(
        path, "\n".join(["text,n", *(f"{t},1" for t in texts())]).encode()
    ),
}


def both(**options):
    catalogs = Catalog("one/catalog.duckdb"), Catalog("three/catalog.duckdb")
    for catalog, workers in zip(catalogs, (1, 3), strict=True):
        catalog.build("data", workers=workers, **options)
    return catalogs


def stored(catalog):
    files = "SELECT * EXCLUDE (recipe, mtime_ns, path) FROM _index.files WHERE part = ''"
    tables = "FROM by_dataset.data ORDER BY 1", "DESCRIBE by_dataset.data", "FROM bad_rows", files
    return [fetch(catalog, sql) for sql in tables]


@pytest.mark.parametrize("name", [name for name in WRITERS if "jsonl" in name or "parquet" in name])
def test_a_build_gives_the_same_index(name, shared):
    WRITERS[name](f"data/{name}")
    one, three = both()
    assert len(shared) > 1
    assert stored(three) == stored(one)
    assert [row["text"] for row in rows_of(three)] == texts()


def test_bad_lines_are_named_and_skipped_alike():
    good = as_lines(regular()).splitlines(keepends=True)
    write_bytes("data/a.jsonl", b"".join([*good[:500], b"{oops\n", *good[500:], b"\xff\n"]))
    with pytest.raises(ShardcatError, match=r"a\.jsonl line 501 is not JSON.*--skip-bad-rows"):
        Catalog("refused.duckdb").build("data", workers=3)
    one, three = both(skip_bad_rows=True)
    assert stored(three) == stored(one)
    assert len(fetch(three, "FROM bad_rows")) == 2


def test_small_shards_beside_a_large_one_keep_their_order(shared):
    for name in "a", "b", "d":
        write_jsonl(f"data/{name}.jsonl", regular()[:2])
    write_jsonl("data/c.jsonl", regular())
    one, three = both()
    assert len(shared) > 4
    assert stored(three) == stored(one)


def noting(batch):
    """Its type widens late, and it tells which batch and which process a row was in."""
    rows = (batch["sample_id"].to_numpy() & 0xFFFFFFFF).tolist()
    return {
        "copy": batch["text"],
        "first": [rows[0] if rows[0] < 500 else rows[0] + 0.5] * len(rows),
        "pid": [os.getpid()] * len(rows),
    }


@pytest.mark.parametrize("name", WRITERS)
def test_a_function_gets_the_same_batches(cat, name, shared):
    WRITERS[name](f"data/{name}")
    cat.build("data", workers=1)
    for workers in 1, 3:
        cat.annotate("data", function=noting, as_=f"by{workers}", batch_size=16, workers=workers)
    assert len(shared) == 3
    rows = rows_of(cat)
    assert [(r["by3_copy"], r["by3_first"]) for r in rows] == [
        (r["by1_copy"], r["by1_first"]) for r in rows
    ]
    assert len({r["by3_first"] for r in rows}) == -(-ROWS // 16)
    assert os.getpid() not in {r["by3_pid"] for r in rows}


def logging_sum(batch):
    with open("calls", "a") as log:
        log.write(f"{len(batch)}\n")
    return {"sum": np.add(batch["n"], batch["score"])}


def test_sidecars_conditions_and_reuse_go_by_the_ranges(cat):
    def update(rows):
        Path("calls").write_text("")
        write_jsonl("data/a.jsonl", rows)
        write_npy("scores/a.npy", [10 * row["n"] for row in rows])
        cat.build("data", sidecar={"score": "scores"}, workers=1)
        cat.annotate("data", function=logging_sum, where="n % 4 = 0", batch_size=16, workers=3)
        return sum(map(int, Path("calls").read_text().split()))

    rows = regular()
    assert update(rows[100:]) == 125
    assert 25 <= update(rows) <= 25 + 3 * 8  # A trial in each worker.
    expected = [11 * n if n % 4 == 0 else None for n in range(ROWS)]
    assert column(cat, "SELECT sum FROM by_dataset.data ORDER BY n") == expected


def failing(batch):
    return {"x": [1 / (n - 555) for n in batch["n"].to_pylist()]}


def test_a_failure_in_a_range_names_its_rows_and_stores_nothing(cat):
    write_jsonl("data/a.jsonl", regular())
    cat.build("data", workers=1)
    with pytest.raises(ShardcatError, match=r"a\.jsonl rows 544 to 559: .*ZeroDivisionError"):
        cat.annotate("data", function=failing, batch_size=16, workers=3)
    assert "x" not in column(cat, "DESCRIBE by_dataset.data")


def test_a_damaged_stream_is_noticed_by_the_last_range(cat):
    path = write_jsonl("data/a.jsonl.gz", regular())
    cat.build("data", workers=1)
    status, content = path.stat(), bytearray(path.read_bytes())
    content[-6] ^= 1  # In its checksum.
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(ShardcatError, match="damaged"):
        cat.annotate("data", function=noting, as_="x", batch_size=16, workers=3)


def test_dedup_finds_the_same_groups(shared):
    write_parquet("data/a.parquet", pa.table({"text": texts() * 4}), row_group_size=700)
    one, three = both()
    shared.clear()
    one.dedup("data", on="text", workers=1)
    three.dedup("data", on="text", workers=3)
    assert len(shared) == 3
    sql = "SELECT dup_group, dup_size FROM by_dataset.data ORDER BY sample_id"
    assert fetch(three, sql) == fetch(one, sql)
    assert {size for _, size in fetch(three, sql)} == {4, 8}
