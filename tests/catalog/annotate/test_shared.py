"""Processes that run one annotation share its shards."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import column, write_jsonl

SCORER = """
import os, time
from pathlib import Path

def score(batch):
    name = os.environ["NAME"]
    with open("calls", "a") as calls:
        calls.write(name)
    while len(set(Path("calls").read_text())) < 2:
        time.sleep(0.02)
    if name == os.environ["DIES"]:
        os._exit(9)
    return {"score": [name] * len(batch)}
"""


@pytest.mark.parametrize("dies", ["", "a", "b"])
def test_each_shard_is_done_once_even_if_a_process_dies(cat, monkeypatch, dies):
    for shard in range(6):
        write_jsonl(f"docs/{shard}.jsonl", [{"n": shard}])
    cat.build("docs")
    Path("scorer.py").write_text(SCORER)
    monkeypatch.setenv("DIES", dies)
    monkeypatch.setenv("SHARDCAT_LOCK_WAIT", "20")
    command = [
        sys.executable,
        *["-m", "catalog", "annotate", "docs", "--function", "scorer.py:score"],
    ]
    running = {}
    for name in "ab":
        monkeypatch.setenv("NAME", name)
        running[name] = subprocess.Popen(command)

    statuses = {name: run.wait(60) for name, run in running.items()}
    assert statuses == {n: 9 * (n == dies) for n in "ab"}
    scores = column(cat, "SELECT score FROM samples")
    assert set(scores) == {"a", "b"} - {dies}
    assert sorted(Path("calls").read_text()) == sorted([*scores, *dies])
