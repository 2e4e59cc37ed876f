"""Two writers of one file give one's whole file, even where the file system's locks do not work."""

import errno
import fcntl
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from catalog import Catalog
from catalog.build import commit
from loaders import ManifestDataset, ShardcatError
from loaders.storage import entry
from loaders.storage.atomic import locked, publish
from tests.support import EVERYTHING, column, read_all, write_bytes, write_numbers, write_parquet


def unsupported(*arguments):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


@pytest.fixture
def no_locks(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", unsupported)


@pytest.fixture
def meanwhile(monkeypatch):
    """Have `rival` run once, right after the next call of a function."""

    def arrange(owner, name, rival):
        real = getattr(owner, name)

        def then_rival(*arguments):
            monkeypatch.setattr(owner, name, real)
            result = real(*arguments)
            rival()
            return result

        monkeypatch.setattr(owner, name, then_rival)

    return arrange


def hidden(folder="."):
    return list(Path(folder).rglob("*.partial*"))


def numbers_in(manifest):
    return [row["n"] for row in read_all(ManifestDataset(manifest))]


@pytest.mark.parametrize(
    ("flock", "winner"), [(unsupported, b"aaaa"), (lambda *arguments: None, b"bbbbbb")]
)
def test_interleaved_writes_are_not_mixed(monkeypatch, flock, winner):
    monkeypatch.setattr(fcntl, "flock", flock)
    with suppress(ShardcatError), publish("file") as first, first.open("wb", 0) as file:
        file.write(b"aa")
        with publish("file") as second:
            second.write_bytes(b"bbbbbb")
        file.write(b"aa")
    assert Path("file").read_bytes() == winner
    assert hidden() == []


def test_manifest(cat, numbers, no_locks, meanwhile):
    meanwhile(os, "fsync", lambda: cat.manifest(EVERYTHING, "m"))
    cat.manifest(f"{EVERYTHING} WHERE n < 2", "m")
    assert numbers_in("m") == [0, 1]
    assert hidden() == []


def test_export(cat, numbers, no_locks, meanwhile):
    manifest = cat.manifest(EVERYTHING, "m")
    meanwhile(os, "fsync", lambda: cat.export(manifest, "out", shard_rows=4))
    cat.export(manifest, "out", shard_rows=4)
    assert pq.read_table("out")["n"].to_pylist() == list(range(12))
    assert hidden() == []


def test_cache_entry_outlasts_a_rival_and_a_clear(cat, no_locks, meanwhile):
    cat.build(write_parquet("data/s.parquet", {"n": [1, 2]}).parent)
    manifest, folder = cat.manifest(EVERYTHING, "m"), os.environ["SHARDCAT_CACHE"]
    os.utime(write_bytes(f"{folder}/entries/.old.arrows.partial.0123abcd", b"half"), (0, 0))
    meanwhile(entry.Writer, "finish", lambda: (numbers_in(manifest), cat.cache("clear")))

    assert numbers_in(manifest) == [1, 2]
    assert cat.cache("status")["entries"] == 1
    assert hidden(folder) == []


def test_first_build_does_not_replace_a_catalog_made_meanwhile(cat, no_locks, meanwhile):
    first, second = (write_numbers(f"{name}/s.arrow", 1).parent for name in "ab")
    meanwhile(commit, "publish", lambda: Catalog(cat.path).build(second))

    with pytest.raises(ShardcatError, match="Run the command again"):
        cat.build(first)
    cat.build(first)

    assert column(cat, "SELECT dataset FROM samples ORDER BY 1") == ["a", "b"]
    assert hidden() == []


def test_first_build_needs_no_hard_links(cat, monkeypatch):
    monkeypatch.setattr(os, "link", unsupported)
    assert cat.build(write_numbers("data/s.arrow", 1).parent).rows == 1
    assert sorted(os.listdir()) == ["catalog.duckdb", "data"]


def test_worker_forked_under_a_lock_does_not_keep_it(monkeypatch):
    context, opened, real = multiprocessing.get_context("fork"), threading.Event(), fcntl.flock
    done = context.Event()
    child = context.Process(target=done.wait)

    def take():
        with locked(Path("lock")):
            return True

    with ThreadPoolExecutor(1) as pool:
        with locked(Path("lock")):
            child.start()
            monkeypatch.setattr(fcntl, "flock", lambda *arguments: (opened.set(), real(*arguments)))
            waiting = pool.submit(take)
            opened.wait()
        try:
            assert waiting.result(timeout=60)
        finally:
            done.set()
            child.join()
