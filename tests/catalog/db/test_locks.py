"""A catalog that others hold, and commands that run at once."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from catalog.build import autosave
from loaders import ManifestDataset
from tests.support import (
    EVERYTHING,
    column,
    fetch,
    read_all,
    run,
    run_process,
    snapshot,
    write_arrow,
)

HOLD_THE_LOCK = """
import sys, duckdb
connection = duckdb.connect(sys.argv[1], read_only=sys.argv[2] == "True")
print("holding", flush=True)
sys.stdin.read()
"""


@contextmanager
def held(path, read_only=False):
    """Another process with the catalog open, as a shell has it. Closing its stdin ends it."""
    command = [sys.executable, "-c", HOLD_THE_LOCK, path, str(read_only)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline().strip() == b"holding"
        yield holder


def test_holder_is_named_and_training_goes_on(cat, numbers):
    manifest, before = cat.manifest(EVERYTHING, "m"), snapshot()
    with held(cat.path) as holder:
        for command in (
            ["query", "FROM samples"],
            ["query", EVERYTHING, "-o", "m"],
            ["build", "data"],
            ["drop", "data"],
            ["show"],
            ["shell"],
        ):
            message = run(*command).failed()
            assert "catalog.duckdb is locked" in message
            assert f"PID {holder.pid}" in message
        assert [row["n"] for row in read_all(ManifestDataset(manifest))] == list(range(12))
    assert snapshot() == before
    assert column(cat, "SELECT count(*) FROM samples") == [12]


def test_build_waits_for_a_holder_to_leave(cat, numbers, monkeypatch):
    monkeypatch.setenv("SHARDCAT_LOCK_WAIT", "60")
    with held(cat.path) as holder:
        threading.Timer(0.2, holder.stdin.close).start()
        assert cat.build("data").rows == 12


def test_reader_shuts_out_a_build_but_not_a_query(cat, numbers):
    before = snapshot()
    with held(cat.path, read_only=True):
        assert column(cat, "SELECT count(*) FROM samples") == [12]
        assert "is locked" in run("build", "data", "--name", "new").failed()
    assert snapshot() == before


def test_long_work_outlasts_a_passing_holder(cat, numbers, monkeypatch):
    monkeypatch.setattr(autosave, "_FIRST_SECONDS", 0)
    with ExitStack() as stack:

        def slow(batch):
            if batch["n"][0].as_py() == 0:
                stack.enter_context(held(cat.path))
            else:
                stack.close()
            return {"m": batch["n"]}

        cat.annotate("data", function=slow)
    assert column(cat, "SELECT sum(m) FROM samples") == [66]


def test_others_work_during_an_annotation_but_its_twin_is_refused(cat, numbers):
    def busy(batch):
        if batch["n"][0].as_py() == 0:
            twin = run("annotate", "data", "--hash", "text", "--as", "m")
            assert f"PID {os.getpid()}" in twin.failed()
            cat.annotate("data", hash="text")
        if batch["n"][0].as_py() == 8:
            write_arrow("data/s0.arrow", [{"n": 100}])
            cat.build("data")
        return batch["n"]

    cat.annotate("data", function=busy, as_="m")

    sql = "SELECT count(*), count(m), count(text_hash), bool_and(m = n) FROM samples"
    assert fetch(cat, sql) == [(9, 8, 8, True)]


@pytest.mark.parametrize("names", [("a", "a"), ("a", "b")])
def test_two_first_builds_at_once(cat, names, monkeypatch):
    monkeypatch.setenv("SHARDCAT_LOCK_WAIT", "60")
    for n in range(50):
        write_arrow(f"data/s{n}.arrow", [{"n": n}])

    with ThreadPoolExecutor() as pool:
        said = list(pool.map(lambda name: run_process("build", "data", "--name", name).ok(), names))

    count = len(set(names))
    assert sum("50 scanned" in line for line in said) == count
    sql = "SELECT count(DISTINCT sample_id), count(*), max(shard_id) FROM samples"
    assert fetch(cat, sql) == [(50 * count,) * 3]
    assert sorted(os.listdir()) == ["catalog.duckdb", "data"]
