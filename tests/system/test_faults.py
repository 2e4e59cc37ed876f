"""Killed processes, full disks and read-only folders: nothing is lost, and a rerun finishes."""

import itertools
import os
import pkgutil
import resource
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest

from catalog.build import autosave
from loaders import Loader, ManifestDataset, ShardcatError
from tests.support import (
    EVERYTHING,
    column,
    limited,
    read_all,
    rows_of,
    run,
    run_forked,
    run_python,
    write_arrow,
    write_bytes,
    write_parquet,
)


def kill_after(function, calls, work):
    """Do the work in a process that gets SIGKILL as the nth call of `function` ends."""
    real, count = pkgutil.resolve_name(function), itertools.count(1)

    def doomed(*arguments, **options):
        number, result = next(count), real(*arguments, **options)
        return result if number < calls else os.kill(os.getpid(), signal.SIGKILL)

    def main():
        with mock.patch(function, doomed):
            work()

    assert run_forked(main) == -signal.SIGKILL


def kill_command_after(function, calls, *command, commit_each=True):
    most_bytes = 0 if commit_each else 1 << 30
    with mock.patch.multiple(autosave, _MOST_BYTES=most_bytes, _FIRST_SECONDS=1000):
        kill_after(function, calls, lambda: run(*command).ok())


def disk_full_at(size):
    """Writes fail beyond this offset in any file."""
    return limited(resource.RLIMIT_FSIZE, size)


def litter(folder="."):
    return [path for end in ("partial*", "lock", "wal") for path in Path(folder).rglob(f"*.{end}")]


def write_noise(path, rows=200_000):
    write_parquet(path, {"x": np.random.default_rng(0).random(rows)})


@pytest.mark.parametrize("commits", [0, 2])
def test_build_killed_inside_a_commit(cat, commits):
    for n in range(4):
        write_arrow(f"data/s{n}.arrow", [{"n": n}])

    kill_command_after("catalog.build.commit.publish", commits + 1, "build", "data")

    if commits:
        assert [row["n"] for row in rows_of(cat)] == [0, 1]
    assert cat.build("data").scanned == 4 - commits
    assert [row["n"] for row in rows_of(cat)] == [0, 1, 2, 3]
    assert litter() == []


@pytest.mark.parametrize("commit_each", [False, True])
def test_killed_annotation_computes_no_finished_shard_again(cat, numbers, commit_each):
    code = "def copy(b):\n print(b['n'][0], file=open('calls', 'a'), flush=True)\n return b['n']"
    write_bytes("copier.py", code.encode())
    command = ("annotate", "data", "--function", "copier.py:copy", "--as", "m")

    kill_command_after("os.fsync", 3, *command, commit_each=commit_each)
    run(*command).ok()

    assert Path("calls").read_text().split() == ["0", "4", "8", "8"]
    assert [row["m"] for row in rows_of(cat)] == list(range(12))
    assert litter() == []


def test_killed_dedup_signs_no_finished_shard_again(cat, numbers):
    kill_command_after("catalog.annotate.dedup.run.sign", 2, "dedup", "data", "--on", "text")

    assert cat.dedup("data", on="text").signed == 1
    assert [row["dup_size"] for row in rows_of(cat)] == [1] * 12


def test_worker_that_is_killed_is_reported(cat, numbers):
    with pytest.raises(ShardcatError, match="worker process died"):
        cat.annotate("data", function=lambda batch: os.kill(os.getpid(), 9), workers=2)
    assert litter() == []


def test_failed_manifest_write_leaves_the_old_one(cat, numbers):
    cat.manifest(f"{EVERYTHING} WHERE n < 2", "m")
    command = ("query", EVERYTHING, "-o", "m")

    with disk_full_at(500):
        outcome = run(*command)
    assert "Cannot write" in outcome.failed()
    kill_command_after("os.fsync", 1, *command)

    assert len(read_all(ManifestDataset("m"))) == 2
    run(*command).ok()
    assert len(read_all(ManifestDataset("m"))) == 12
    assert litter() == []


def test_failed_cache_write_leaves_no_entry(cat):
    write_noise("data/a.parquet", 10_000)
    write_noise("data/b.parquet", 10_000)
    cat.build("data")
    manifest, cache = cat.manifest(EVERYTHING, "m"), os.environ["SHARDCAT_CACHE"]

    with disk_full_at(500), pytest.raises(ShardcatError, match="SHARDCAT_CACHE"):
        ManifestDataset(manifest)[0]
    first = cat.manifest(f"{EVERYTHING} WHERE shard_index = 0", "first")
    kill_command_after("loaders.storage.entry.Writer.finish", 1, "cache", "warm", first.path)
    assert litter(cache)

    assert ManifestDataset(manifest)[10_000]["x"] == np.random.default_rng(0).random()
    assert litter(cache) == []
    assert ManifestDataset(manifest)[0]["x"] == np.random.default_rng(0).random()


@pytest.mark.parametrize("limit", [10_000_000, 400_000])
def test_filling_that_is_killed_or_finds_the_disk_full(cat, monkeypatch, limit):
    for shard in range(16):
        write_parquet(f"data/{shard:02}.parquet", {"n": np.arange(5000) + 5000 * shard})
    cat.build("data")
    manifest, cache = cat.manifest(EVERYTHING, "m"), os.environ["SHARDCAT_CACHE"]
    monkeypatch.setenv("SHARDCAT_CACHE_LIMIT", str(limit))

    def epoch():
        list(Loader(ManifestDataset(manifest), 500, shuffle=True))

    kill_after("loaders.storage.entry.Writer.finish", 4, epoch)
    assert litter(cache)
    loader, seen = Loader(ManifestDataset(manifest), 500, shuffle=True), []
    with disk_full_at(5000), pytest.raises(ShardcatError, match="SHARDCAT_CACHE"):
        for batch in loader:
            seen += batch["n"].tolist()
    seen += [n for batch in loader for n in batch["n"].tolist()]

    assert sorted(seen) == list(range(80_000))
    assert litter(cache) == []
    assert cat.cache("status")["bytes"] <= limit


@pytest.mark.parametrize("room", [100, 300_000])
def test_full_disk_during_a_first_build(cat, room):
    write_noise("data/a.parquet")
    with disk_full_at(room):
        outcome = run("build", "data")
    assert "catalog.duckdb" in outcome.failed()
    assert os.listdir() == ["data"]
    assert cat.build("data").rows == 200_000


@pytest.mark.parametrize("rows", [5_000, 200_000])  # To the log, and straight to the file.
def test_full_disk_during_a_later_build(cat, numbers, rows):
    write_noise("noise/a.parquet", rows)
    with disk_full_at(50_000):
        outcome = run("build", "noise")
    assert "catalog.duckdb" in outcome.failed()
    assert [row["n"] for row in rows_of(cat)] == list(range(12))
    assert cat.build("noise").rows == rows
    assert litter() == []


@pytest.mark.parametrize("room", [100, 2000])  # For no result, and for results but no commit.
def test_full_disk_during_an_annotation(cat, numbers, room):
    with disk_full_at(room):
        outcome = run("annotate", "data", "--hash", "text")
    assert "Cannot write" in outcome.failed()
    assert len(rows_of(cat)) == 12
    cat.annotate("data", hash="text")
    assert column(cat, "SELECT count(*) FROM samples WHERE text_hash = sha256(text)") == [12]
    assert litter() == []


AS_A_READER = """
import ctypes, os, sys

if os.getuid() == 0:  # Without capabilities, root obeys permissions like any owner.
    header, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    ctypes.CDLL(None).capset(header, nothing)
try:
    open("shared/probe", "w")
    sys.exit(77)
except PermissionError:
    pass

from catalog import Catalog, ShardcatError
from loaders import ManifestDataset

cat = Catalog("shared/catalog.duckdb")
assert cat.query("FROM samples").num_rows == 2
assert cat.verify(deep=True).ok
assert cat.build("shared/data").scanned == 0
for manifest in ("shared/m", cat.manifest("SELECT sample_id FROM samples", "own")):
    assert [row["n"] for row in ManifestDataset(manifest).__getitems__([0, 1])] == [0, 1]
for write in (
    lambda: cat.build("shared/data", name="other"),
    lambda: cat.annotate("data", hash="n"),
    lambda: cat.manifest("SELECT sample_id FROM samples", "shared/new"),
    lambda: Catalog("shared/new.duckdb").build("shared/data"),
):
    try:
        write()
    except ShardcatError as error:
        print(error)
"""


def test_read_only_folder_can_be_read_and_writes_say_why_not():
    write_arrow("shared/data/a.arrow", [{"n": 0}])
    write_parquet("shared/data/b.parquet", [{"n": 1}])
    run("build", "shared/data", "--db", "shared/catalog.duckdb").ok()
    run("query", EVERYTHING, "-o", "shared/m", "--db", "shared/catalog.duckdb").ok()
    paths = [Path("shared"), *Path("shared").rglob("*")]
    for path in paths:
        path.chmod(0o555)
    try:
        outcome = run_python("-c", AS_A_READER)
    finally:
        for path in paths:
            path.chmod(0o755)

    if outcome.status == 77:
        pytest.skip("permissions do not bind this user")
    assert outcome.ok().count("Permission denied") == 4


@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_interrupted_export_is_finished_by_a_rerun(cat, fault):
    for shard, rows in enumerate((10, 50_000, 10)):
        write_noise(f"data/s{shard}.parquet", rows)
    cat.build("data")
    cat.manifest(EVERYTHING, "m")
    command = "export", "m", "out", "--as", "mirror"
    if fault == "kill":
        kill_command_after("catalog.export.mirror._write_checked", 2, *command)
    else:
        with disk_full_at(100_000):
            assert "s1.parquet" in run(*command).failed()
    assert [path.name for path in Path("out/data").glob("s*")] == ["s0.parquet"]
    assert "2 files written, 1 done before" in run(*command).ok()
    assert pq.read_table("out/data") == pq.read_table("data")
    assert not litter()
