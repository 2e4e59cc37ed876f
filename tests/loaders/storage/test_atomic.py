"""A large file goes to the disk while it is written."""

import errno
import os
import threading

import pytest

from loaders import ShardcatError
from loaders.storage.atomic import publish, syncing_early

CONTENT = bytes(range(256)) * 20_000


def write_until(event, target):
    with publish(target) as scratch, syncing_early(scratch), scratch.open("wb") as file:
        file.write(CONTENT)
        assert event.wait(30)
        file.write(b"end")


def test_the_last_sync_covers_all_and_comes_before_the_name(tmp_path, monkeypatch):
    target, synced, seen = tmp_path / "file", threading.Event(), []

    def fsync(descriptor):
        seen.append((os.fstat(descriptor).st_size, target.exists()))
        synced.set()

    monkeypatch.setattr(os, "fsync", fsync)
    write_until(synced, target)

    assert seen[-1] == (len(CONTENT) + 3, False) and len(seen) == 2
    assert target.read_bytes() == CONTENT + b"end"


def test_a_failure_that_only_an_early_sync_reports_publishes_nothing(tmp_path, monkeypatch):
    failed = threading.Event()

    def fsync(descriptor):
        if not failed.is_set():
            failed.set()
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(ShardcatError, match="Cannot write"):
        write_until(failed, tmp_path / "out" / "file")
    assert list((tmp_path / "out").iterdir()) == []
