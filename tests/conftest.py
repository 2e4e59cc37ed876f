"""Every test runs in its own folder, with its own cache and none of the user's settings."""

import os
from pathlib import Path

import pytest
import torch

from catalog import Catalog

pytest.register_assert_rewrite("support")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch):
    for name in list(os.environ):
        if name.startswith("SHARDCAT_") or name in ("CATALOG_DB", "RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("SHARDCAT_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("SHARDCAT_LOCK_WAIT", "0")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cat(tmp_path):
    """A catalog that is yet to be built, where commands look for it without --db."""
    with Catalog(tmp_path / "catalog.duckdb") as catalog:
        yield catalog


@pytest.fixture
def realfiles():
    """Files that other projects wrote. They are kept outside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "realfiles"
    if not folder.is_dir():
        pytest.skip("../shared/realfiles is absent")
    return folder
