import pyarrow as pa
import pytest

from catalog import Catalog
from tests.support import write_arrow
from tests.support.runs import SOURCES, tokens_of


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """A catalog of `SOURCES`, with a manifest of each beside it. Tests must not change it."""
    folder = tmp_path_factory.mktemp("sources")
    catalog = Catalog(folder / "catalog.duckdb")
    for name, numbers in SOURCES.items():
        for shard in range(3):
            some = numbers[shard::3]
            ids = pa.array(map(tokens_of, some), pa.list_(pa.int32()))
            write_arrow(folder / name / f"{shard}.arrow", {"n": some, "ids": ids})
        catalog.build(folder / name, tokens="ids", workers=1)
        sql = f"SELECT sample_id, tokens, n, n % 3 AS kind FROM samples WHERE dataset = '{name}'"
        catalog.manifest(sql, folder / f"{name}.manifest")
    return catalog
