"""Values that Parquet, Arrow or a tar cannot hold as they are."""

import json
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.support import EVERYTHING, write_bytes, write_jsonl

PLAIN = [{"role": "user", "content": "hi"}]
PARTS = [{"role": "user", "content": [{"type": "image"}]}]


def exported(cat, **options):
    cat.build("data")
    cat.export(cat.manifest(EVERYTHING, "m"), "out", **options)


@pytest.mark.parametrize("kind", ["parquet", "webdataset"])
def test_lone_surrogates_are_replaced_and_counted(cat, caplog, kind):
    row = {"text": "a\ud83d 😀 \udc00", "m": [{"content": "\ud800"}]}
    write_bytes("data/a.jsonl", f"{json.dumps(row)}\n".encode() * 2)
    exported(cat, as_=kind, shard_rows=1)

    if kind == "parquet":
        found = pq.read_table("out").to_pylist()[0]
    else:
        with tarfile.open(min(Path("out").glob("p*"))) as tar:
            text, rest = (tar.extractfile(member).read() for member in tar)
        found = {"text": text.decode()} | json.loads(rest)
    assert found == {"text": "a\ufffd 😀 \ufffd", "m": [{"content": "\ufffd"}]}
    assert [("'text'" in m, m.partition("U+FFFD: ")[2][:2]) for m in caplog.messages] == [
        (False, "2 "),
        (True, "4 "),
    ]


@pytest.mark.parametrize("shards", ["aa", "ab"])
def test_messages_of_text_or_parts_become_json_text(cat, caplog, shards):
    for name in set(shards):
        chats = zip(shards, [PLAIN, PARTS], strict=True)
        write_jsonl(f"data/{name}.jsonl", [{"m": m, "e": {}} for at, m in chats if at == name])
    exported(cat)
    assert list(map(json.loads, pq.read_table("out")["m"].to_pylist())) == [PLAIN, PARTS]
    assert "No one type holds m" in caplog.text


def test_rare_parts_become_json_text_in_their_place(cat, caplog):
    write_jsonl("data/a.jsonl", [{"m": PARTS if row == 1 else PLAIN} for row in range(2000)])
    exported(cat)
    first, second = pq.read_table("out")["m"][:2].to_pylist()
    assert (first, json.loads(second[0]["content"])) == (PLAIN, PARTS[0]["content"])
    assert "written as JSON text: 1 " in caplog.text
