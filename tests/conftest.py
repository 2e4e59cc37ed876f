"""Every test runs in its own folder, with its own cache and none of the user's settings.

`make test` leaves out what is marked `slow`: torchrun, Ray, the frameworks, training runs, the
viewer in a browser, earlier releases' programs and manuals, public files, and the rest of a grid of
which it runs a sample.
"""

import gc
import os
import runpy
import shutil
from pathlib import Path

import pytest
import torch

from catalog import Catalog

pytest.register_assert_rewrite("tests.support")
torch.set_num_threads(1)

# Named here rather than marked in place, so that a quick run does not even import them.
SLOW_FILES = {
    Path(__file__).parent / name
    for name in (
        "catalog/view/test_installed.py",
        "catalog/view/test_screens.py",
        "compat/test_manuals.py",
        "compat/test_upgrade.py",
        "loaders/formats/test_realfiles.py",
        "system/test_frameworks.py",
        "system/test_torchrun.py",
        "system/test_trainer.py",
        "system/test_workloads.py",
    )
}


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: run by `make test-all`, and not by `make test`")


def pytest_ignore_collect(collection_path, config):
    return (config.option.markexpr == "not slow" and collection_path in SLOW_FILES) or None


def pytest_itemcollected(item):
    if item.path in SLOW_FILES:
        item.add_marker("slow")


def pytest_collection_finish():
    """What is imported stays to the end, and each full collection would look it over again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_settings(tmp_path_factory):
    """Its scope is the widest, so that it also covers the fixtures that tests share."""
    with pytest.MonkeyPatch.context() as environment:
        for name in list(os.environ):
            if name.startswith("SHARDCAT_") or name in ("CATALOG_DB", "RANK", "WORLD_SIZE"):
                environment.delenv(name)
        environment.setenv("SHARDCAT_CACHE", str(tmp_path_factory.mktemp("cache")))
        environment.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
        environment.setenv("SHARDCAT_LOCK_WAIT", "0")
        environment.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    (cache := tmp_path.with_name(f"cache-of-{tmp_path.name}")).mkdir()
    monkeypatch.setenv("SHARDCAT_CACHE", str(cache))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cat(tmp_path):
    """A catalog that is yet to be built, where commands look for it without --db."""
    with Catalog(tmp_path / "catalog.duckdb") as catalog:
        yield catalog


@pytest.fixture
def numbers(cat, built_numbers):
    """`cat` as `build_numbers` leaves it. It is a copy, which is much quicker than a build."""
    shutil.copytree(built_numbers, cat.path.parent, dirs_exist_ok=True)
    return cat.path.parent / "data"


@pytest.fixture(scope="session")
def built_numbers(tmp_path_factory):
    from tests.support import build_numbers

    folder = tmp_path_factory.mktemp("numbers")
    build_numbers(Catalog(folder / "built" / "catalog.duckdb"))
    # Moved, so that no copy can fall back on the shards that the catalog was built from.
    return (folder / "built").rename(folder / "moved")


@pytest.fixture
def demo(made_demo, tmp_path):
    """The test's folder, as `catalog demo` leaves it."""
    shutil.copytree(made_demo, tmp_path, dirs_exist_ok=True)


@pytest.fixture(scope="session")
def made_demo(tmp_path_factory):
    from tests.support import run

    folder = tmp_path_factory.mktemp("demo")
    with pytest.MonkeyPatch.context() as patch:
        # Its training is slow and leaves no file. `make wheel-check` runs it.
        patch.setattr(runpy, "run_path", lambda *_, **__: None)
        run("demo", folder / "made").ok()
    return (folder / "made").rename(folder / "moved")


@pytest.fixture
def realfiles():
    """Files that other projects wrote. They are kept outside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "realfiles"
    if not folder.is_dir():
        pytest.skip("../shared/realfiles is absent")
    return folder
