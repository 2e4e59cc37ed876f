"""Training never loads the database, and a command waits for no other's imports."""

from tests.support import EVERYTHING, run_python, write_parquet

READ_A_BATCH = """
import importlib, pkgutil, sys
import loaders

for module in pkgutil.walk_packages(loaders.__path__, "loaders."):
    if not module.name.startswith(("loaders.trainer", "loaders.hf")):  # They need extras.
        importlib.import_module(module.name)
[batch] = loaders.Loader(loaders.ManifestDataset("m"), 2)
assert batch["n"].tolist() == [1, 2]
print(*sys.modules)
"""

RUN_A_COMMAND = """
import atexit, sys
from catalog.cli import main

atexit.register(lambda: print(*sys.modules))
main()
"""


def packages(modules):
    return {name.strip().partition(".")[0] for name in modules}


def test_loaders_imports_no_database_code(cat):
    write_parquet("data/s.parquet", {"n": [1, 2]})
    cat.build("data")
    cat.manifest(EVERYTHING, "m")

    imported = packages(run_python("-c", READ_A_BATCH).ok().split())

    assert "torch" in imported
    assert not imported & {"catalog", "duckdb", "_duckdb", "sqlalchemy"}


def test_commands_import_only_what_they_need():
    write_parquet("data/s.parquet", {"n": [1, 2]})
    heavy = {"torch", "sqlalchemy", "pandas", "PIL", "jinja2", "matplotlib", "catalog.annotate"}

    for words in ["build", "data"], ["query", EVERYTHING], ["query", EVERYTHING, "-o", "m"]:
        imported = set(run_python("-c", RUN_A_COMMAND, *words).ok().split())
        assert "duckdb" in imported
        assert not imported & heavy, words
    assert not {"numpy", "duckdb"} & set(run_python("-c", RUN_A_COMMAND, "--help").ok().split())
