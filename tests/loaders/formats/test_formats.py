"""Each format gives back the rows that were written, in SQL and in training."""

import json
from datetime import date, datetime
from decimal import Decimal
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from tests.support import (
    column,
    fetch,
    image_bytes,
    pixels,
    rows_of,
    write_arrow,
    write_bytes,
    write_jsonl,
    write_parquet,
    write_tar,
)

ROWS = [
    {
        "n": n,
        "score": n / 4,
        "even": n % 2 == 0,
        "note": None if n % 3 == 0 else f'naïve "{n}"\n猫',
        "tags": ["a", "b"][: n % 3],
        "meta": {"year": 2000 + n},
        "text": f"{n} é " * 200,
        "input_ids": list(range(n + 1)),
    }
    for n in range(10)
]

WRITERS = {
    "parquet": (".parquet", partial(write_parquet, row_group_size=2)),
    "arrow-file": (".arrow", partial(write_arrow, batch_rows=2)),
    "arrow-stream": (".arrow", partial(write_arrow, batch_rows=2, stream=True)),
    "arrow-compressed": (".arrow", partial(write_arrow, batch_rows=2, compression="zstd")),
    "jsonl": (".jsonl", write_jsonl),
    "jsonl-gz": (".jsonl.gz", write_jsonl),
    "jsonl-zst": (".jsonl.zst", write_jsonl),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_rows_come_back_as_written(cat, kind):
    suffix, write = WRITERS[kind]
    write(f"data/a{suffix}", ROWS[:7])
    write(f"data/b{suffix}", ROWS[7:])

    report = cat.build("data")

    assert (report.dataset, report.shards, report.rows) == ("data", 2, 10)
    indexed = "SELECT n, score, even, note, tags, text_length, input_ids_length FROM samples"
    assert fetch(cat, f"{indexed} ORDER BY dataset_row") == [
        (r["n"], r["score"], r["even"], r["note"], r["tags"], len(r["text"].encode()), r["n"] + 1)
        for r in ROWS
    ]
    assert rows_of(cat) == ROWS
    scattered = "SELECT sample_id FROM samples WHERE n <> 4 ORDER BY n * 7 % 10"
    assert rows_of(cat, scattered) == [ROWS[n] for n in (0, 3, 6, 9, 2, 5, 8, 1, 7)]


def test_decimals_times_and_maps_come_as_pyarrow_gives_them(cat):
    row = {"price": Decimal("1.25"), "day": date(2024, 2, 29), "at": datetime(2024, 1, 1, 12, 30)}
    counts = pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int64()))
    write_parquet("data/a.parquet", pa.Table.from_pylist([row]).append_column("counts", counts))
    cat.build("data")

    assert cat.query('SELECT price, day, "at" FROM samples').to_pylist() == [row]
    assert rows_of(cat) == [row | {"counts": [["a", 1]]}]


def test_one_dataset_may_mix_formats(cat):
    for at, (suffix, write) in enumerate(WRITERS.values()):
        write(f"data/s{at}{suffix}", [ROWS[at]])
    cat.build("data")
    assert rows_of(cat) == ROWS[: len(WRITERS)]


def test_save_to_disk_folder_has_only_the_files_that_its_state_lists(cat):
    names = ["data-00000-of-00002.arrow", "data-00001-of-00002.arrow"]
    write_arrow(f"saved/{names[0]}", ROWS[:6], stream=True)
    write_arrow(f"saved/{names[1]}", ROWS[6:], stream=True)
    write_arrow("saved/cache-0123.arrow", ROWS[:2], stream=True)
    Path("saved/state.json").write_text(
        json.dumps({"_data_files": [{"filename": n} for n in names]})
    )
    Path("saved/dataset_info.json").write_text("{}")

    cat.build("saved")

    assert column(cat, "SELECT shard FROM shards") == names
    assert rows_of(cat) == ROWS


def test_jsonl_rows_may_lack_keys_and_the_last_newline(cat):
    write_bytes("data/a.jsonl", b'{"a": 1}\r\n\n{"b": "x"}\n{"a": 3, "b": "y"}')
    cat.build("data")
    assert rows_of(cat) == [{"a": 1, "b": None}, {"a": None, "b": "x"}, {"a": 3, "b": "y"}]


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz", ".tgz"])
def test_tar_members_are_grouped_by_key_and_decoded_by_extension(cat, suffix):
    expected = [
        {
            "key": f"slide/{n}",
            "png": image_bytes(pixels(n)),
            "json": {"mag": 10 * n},
            "mag": 10 * n,
            "txt": f"caption é {n}",
            "cls": n,
            "npy": [n, 0.5],
        }
        for n in range(3)
    ]
    members = {}
    for row in expected:
        members |= {f"{row['key']}.{end}": row[end] for end in ("png", "json", "txt", "cls")}
        members[f"{row['key']}.npy"] = np.array(row["npy"], np.float32)
    write_tar(f"data/a{suffix}", members)

    cat.build("data")

    assert fetch(cat, "SELECT key, mag, cls, png_length FROM samples ORDER BY row_idx") == [
        (row["key"], row["mag"], row["cls"], len(row["png"])) for row in expected
    ]
    backwards = "SELECT sample_id FROM samples ORDER BY mag DESC"
    assert rows_of(cat, backwards, images="bytes") == expected[::-1]


def test_tar_sample_without_a_member_has_none_there(cat):
    write_tar("data/a.tar", {"0.txt": "zero", "0.cls": 7, "1.txt": "one"})
    cat.build("data")
    assert rows_of(cat) == [
        {"key": "0", "txt": "zero", "cls": 7},
        {"key": "1", "txt": "one", "cls": None},
    ]


def test_key_split_last_keeps_dots_in_keys(cat):
    write_tar("data/a.tar", {"v1.0.txt": "old", "v1.1.txt": "new"})
    cat.build("data", key_split="last")
    assert rows_of(cat) == [{"key": "v1.0", "txt": "old"}, {"key": "v1.1", "txt": "new"}]
