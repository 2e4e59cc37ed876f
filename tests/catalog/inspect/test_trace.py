"""`catalog trace` says what the real Loader delivers."""

import json
from pathlib import Path

import pytest

import loaders
from catalog import Catalog, ShardcatError
from loaders import Blocks, ByLength, GroupBy, Pack, Shards
from tests.support import plain, run, write_arrow

SQL = (
    "SELECT sample_id, tokens, n % 3 AS kind, n // 12 AS stage FROM samples, range(2) t(copy) "
    "WHERE copy = 0 OR n < 2 ORDER BY stage, copy, n"
)
RULES = [None, GroupBy("kind"), GroupBy("kind", interleave=False), ByLength(2), Pack("ids", 5)]


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """23 rows, two of them repeats, in two stages. Each token is its row's `n`. No catalog."""
    folder = tmp_path_factory.mktemp("traced")
    for shard in range(3):
        rows = [{"n": n, "ids": [n] * (1 + n % 7)} for n in range(shard * 7, shard * 7 + 7)]
        write_arrow(folder / "data" / f"s{shard}.arrow", rows)
    cat = Catalog(folder / "catalog.duckdb")
    cat.build(folder / "data", tokens="ids", payload="ids")
    written = cat.manifest(SQL, folder / "m")
    cat.path.unlink()
    return written


def number(row):
    return int(row["shard"][1]) * 7 + row["row"]


def delivered(batch):
    """The `n` of each row in a batch, or of each document that it packs."""
    batch = plain(batch)
    if "cu_seqlens" not in batch:
        return batch["n"]
    return {n for sequence in batch["ids"] for n in sequence} - {-1}


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("batching", RULES, ids=repr)
@pytest.mark.parametrize("shuffle", [False, True, Shards(), Blocks(2, 2)], ids=repr)
def test_trace_agrees_with_the_loader(cat, manifest, shuffle, batching, drop_last):
    packs = isinstance(batching, Pack)
    options = {"shuffle": shuffle, "seed": 5, "drop_last": drop_last, "world_size": 3}
    options["batching"] = Pack("ids", 5, pad_id=-1) if packs else batching
    dataset, seen = loaders.ManifestDataset(manifest), []
    for rank in range(3):
        loader = loaders.Loader(dataset, 1 if drop_last else 2, rank=rank, **options)
        batches = list(loader)
        state = loader.state_dict()  # At the start of the second epoch, which it also covers.
        seen.append(batches + list(loader))

    traced = []
    for step, batches in enumerate(zip(*seen, strict=True)):
        rows = cat.trace(manifest, state, step=step, world_size=3)
        traced += rows
        for rank, batch in enumerate(batches):
            own = [row for row in rows if row["rank"] == rank]
            assert (set if packs else list)(map(number, own)) == delivered(batch)
            assert own[0]["is_padding"] == any(plain(batch.get("is_padding", [])))
            assert packs or [row["sample_id"] for row in own] == batch["sample_id"].tolist()
    for sample in {row["sample_id"] for row in traced if number(row) in (1, 13, 20)}:
        found = cat.trace(manifest, state, sample=sample, world_size=3)
        assert found == [row for row in traced if row["sample_id"] == sample]
    with pytest.raises(ShardcatError, match="saved epoch ends"):
        cat.trace(manifest, state, step=len(seen[0]))


@pytest.fixture
def state(manifest):
    loader = loaders.Loader(loaders.ManifestDataset(manifest), 4)
    Path("state.json").write_text(json.dumps(loader.state_dict()))
    return "--state", "state.json"


def test_the_command_prints_a_table_or_json(manifest, state):
    rows = json.loads(run("trace", manifest.path, *state, "--step", 2, "--json").ok())
    assert [(row["step"], number(row)) for row in rows] == [(2, 8), (2, 9), (2, 10), (2, 11)]

    sample = rows[3]["sample_id"]
    printed = run("trace", manifest.path, *state, "--sample", sample, "--world-size", 2).ok()
    assert printed.splitlines()[2].split() == ["2", "0", "1", str(sample), "data", "s1.arrow", "4"]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ([], 2, "exactly one of"),
        (["--step", 0, "--sample", 1], 2, "exactly one of"),
        (["--step", -1], 2, "--step is -1"),
        (["--step", 0, "--world-size", 3], 2, "does not divide"),
        (["--sample", 2**70], 1, "no row with the sample_id"),
        (["--step", 0, "--state", "absent.json"], 1, "Cannot read a loader state"),
        (["--step", 0, "--state", "list.json"], 1, "not a loader state"),
    ],
)
def test_mistakes_are_explained(manifest, state, flags, status, message):
    Path("list.json").write_text("[]")
    assert message in run("trace", manifest.path, *state, *flags).failed(status)
