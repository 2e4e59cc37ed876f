"""What the loader's tests share: manifests, and a way to run all the ranks of a job in turn."""

import multiprocessing
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pyarrow as pa
import torch

from catalog import Catalog
from loaders import Blocks, Loader, ManifestDataset, Shards, Stream
from tests.support import plain, write_arrow

_FOLDER = tempfile.TemporaryDirectory(prefix="shardcat-tests-")

SHUFFLES = [False, True, Shards(), Blocks(3, 2), Stream(2)]
EVERY_ROW = "SELECT sample_id, tokens FROM samples"
UNEVEN_SHARDS = (1, 7, 100)
STAGED_SHARDS = (5, 9, 1, 12, 8, 10)
STAGED = """
    SELECT sample_id, tokens, (n >= 20)::INT AS stage, if(n % 4 = 0, 'rare', 'common') AS component,
        n % 3 AS kind
    FROM samples WHERE n < 43 ORDER BY n
"""


def ids_of(n):
    """Row n's tokens. No token is 0 or comes twice, and a few rows have none."""
    return [100 * (n + 1) + at for at in range(n * 7 % 11)]


@cache
def corpus(sizes):
    """A catalog over shards of these sizes, in which `n` counts rows. Tests must not change it."""
    folder, first = Path(tempfile.mkdtemp(dir=_FOLDER.name)), 0
    for shard, size in enumerate(sizes):
        numbers = range(first, first := first + size)
        ids = pa.array([ids_of(n) for n in numbers], pa.list_(pa.int32()))
        data = {"n": numbers, "home": [shard] * size, "ids": ids}
        write_arrow(folder / "data" / f"s{shard}.arrow", data)
    catalog = Catalog(folder / "catalog.duckdb")
    catalog.build(folder / "data", tokens="ids", workers=1)
    return catalog


@cache
def manifest(sql=EVERY_ROW, sizes=UNEVEN_SHARDS):
    path = Path(tempfile.mkdtemp(dir=_FOLDER.name)) / "train.manifest"
    corpus(sizes).manifest(sql, path)
    return path


def shared(sql=EVERY_ROW, sizes=UNEVEN_SHARDS, **options):
    return ManifestDataset(manifest(sql, sizes), **options)


def staged(**options):
    """43 rows of 6 shards, in two stages, with components at 1 to 3 and three kinds."""
    return shared(STAGED, STAGED_SHARDS, **options)


def values(batches, name="n"):
    return [value for batch in batches for value in plain(batch[name])]


def job(dataset, global_batch, world_size, **options):
    return [
        Loader(dataset, global_batch // world_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def joined(parts, name="n"):
    """The global batch that the ranks' batches make up."""
    return values([part for part in parts if not any(part.get("is_padding", ()))], name)


@contextmanager
def start_method(name):
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(name, force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(before, force=True)


def varied(rows):
    """A collate_fn whose tensors differ in size, dtype and layout."""
    n = rows[0]["n"]
    return {
        "large": torch.full((300_001,), n, dtype=torch.uint8),
        "wide": torch.arange(n, n + 90_000.0).reshape(300, 100, 3).permute(2, 0, 1),
        "half": torch.tensor([n], dtype=torch.bfloat16),
        "scalar": torch.tensor(n > 0),
        "empty": torch.zeros(0, 3),
    }
