"""Files from a later version, and files that are not ours, are refused rather than misread."""

from pathlib import Path

import duckdb
import pyarrow as pa
import pytest

from loaders import ManifestDataset, ShardcatError
from tests.support import EVERYTHING, run, snapshot, write_arrow


def test_newer_catalog_is_refused_and_left_alone(cat, numbers):
    with duckdb.connect(cat.path) as connection:
        connection.execute("UPDATE _index.meta SET version = 99")
    before = snapshot()

    for command in (["query", "FROM samples"], ["show"], ["build", "data", "--name", "more"]):
        message = run(*command).failed()
        assert "version 99" in message
        assert "Upgrade" in message
    assert snapshot() == before


def test_newer_manifest_is_refused(cat, numbers):
    cat.manifest(EVERYTHING, "m")
    table = pa.ipc.open_file("m").read_all()
    write_arrow("newer", table.replace_schema_metadata({"shardcat.manifest": "99"}))

    with pytest.raises(ShardcatError, match=r"version 99 .*Upgrade"):
        ManifestDataset("newer")
    assert "version 99" in run("query", "FROM m", "--with", "m=newer").failed()


def test_cut_manifest_and_other_files_are_refused(cat, numbers):
    whole = cat.manifest(EVERYTHING, "m").path.read_bytes()
    Path("cut").write_bytes(whole[: len(whole) // 2])
    Path("empty").touch()

    for path in ("cut", "empty", "data/s0.arrow", "catalog.duckdb"):
        with pytest.raises(ShardcatError, match=f"{path} is not a whole manifest"):
            ManifestDataset(path)
    assert "(it is cut short). Copy it again" in run("verify", "cut").failed()
