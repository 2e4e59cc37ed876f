"""Small files are sent to workers in groups, and their rows are written together."""

import gc
import os
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from catalog import Catalog
from loaders import ShardcatError
from tests.support import fetch, write_tar

SHARDS = 75
ROWS = "SELECT key, n, note, draw_key FROM samples ORDER BY dataset_row"


def test_groups_of_tars_give_the_rows_of_one_at_a_time():
    for shard in range(SHARDS):
        members = {}
        for row in range(1 + shard % 3):
            about = {"n": shard * 10 + row} | ({"note": "late"} if shard > 70 else {})
            members[f"{shard}_{row}.json"] = b"{" if (shard, row) == (41, 1) else about
        write_tar(f"data/{shard:02}.tar", members)
    (grouped := Catalog("grouped.duckdb")).build("data", workers=2, skip_bad_rows=True)
    rows = fetch(grouped, ROWS)
    assert [row[:3] for row in rows] == [
        (f"{shard}_{row}", shard * 10 + row, "late" if shard > 70 else None)
        for shard in range(SHARDS)
        for row in range(1 + shard % 3)
        if (shard, row) != (41, 1)
    ]
    for shard in range(SHARDS - 1):
        os.remove(f"data/{shard:02}.tar")
    (alone := Catalog("alone.duckdb")).build("data")
    assert fetch(alone, ROWS) == rows[-3:]


@pytest.mark.parametrize("rows", [2, 200])
@pytest.mark.parametrize(("number", "kind"), [(-(2**53), float), (-(2**53) - 1, str)])
def test_integers_meet_floats_alike_in_short_and_long_files(rows, number, kind):
    os.mkdir("data")
    pq.write_table(pa.table({"n": [number] + [None] * rows}), "data/0.parquet")
    pq.write_table(pa.table({"n": [0.5]}), "data/1.parquet")
    (catalog := Catalog("catalog.duckdb")).build("data")
    assert fetch(catalog, "SELECT n FROM samples WHERE dataset_row = 0") == [(kind(number),)]


def test_a_name_ends_at_its_first_zero_byte():
    names = "a.txt", "b.txt\0c.txt", "d.txt"
    write_tar("data/0.tar", dict.fromkeys(names, "word"), tarfile.USTAR_FORMAT)
    (catalog := Catalog("catalog.duckdb")).build("data")
    assert fetch(catalog, "SELECT key FROM samples ORDER BY key") == [("a",), ("b",), ("d",)]


def test_a_build_leaves_the_garbage_collector_as_it_was():
    write_tar("data/0.tar", {"a.txt": b"one"})
    before, catalog = gc.get_threshold(), Catalog("catalog.duckdb")
    catalog.build("data")
    assert gc.get_threshold() == before
    with pytest.raises(ShardcatError, match="does not exist"):
        catalog.build("absent")
    assert gc.get_threshold() == before
