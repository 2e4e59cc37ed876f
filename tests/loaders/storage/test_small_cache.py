"""A cache that cannot hold the manifest gives the same batches, within its limit."""

import json
import multiprocessing
import os
import re
import shutil
import threading
import time
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from torch.utils.data import DataLoader

from catalog import Catalog
from loaders import (
    BatchSampler,
    Blocks,
    ByLength,
    GroupBy,
    Loader,
    ManifestDataset,
    Pack,
    Pick,
    ShardcatError,
    Shards,
    Stream,
)
from loaders.read.shard_file import ShardFile
from loaders.read.stage.copies import Copies
from loaders.storage.cache import Cache
from tests.support import (
    EVERYTHING,
    dataset_of,
    plain,
    run,
    run_python,
    write_jsonl,
    write_npy,
    write_parquet,
)

SHARDS, ROWS, TEXT_BYTES = 24, 100, 1000
SIZE = SHARDS * ROWS * TEXT_BYTES
SHUFFLES = [False, True, Shards(), Blocks(10, 4), Stream(2), Stream(1, 2)]


def text_of(n):
    return f"{n:04}" * (TEXT_BYTES // 4)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Datasets `parquet` and `zst` with the same rows, and `pairs` that point into the first."""
    folder = tmp_path_factory.mktemp("corpus")
    for shard in range(SHARDS):
        rows = [
            {"n": n, "kind": n % 3, "text": text_of(n), "ids": [n + 1] * (1 + n % 5)}
            for n in range(shard * ROWS, (shard + 1) * ROWS)
        ]
        write_parquet(folder / f"parquet/{shard:02}.parquet", rows)
        write_jsonl(folder / f"zst/{shard:02}.jsonl.zst", rows)
        write_npy(folder / f"scores/{shard:02}.npy", [row["n"] / 2 for row in rows])
    drawn = np.random.default_rng(0).integers(SHARDS * ROWS, size=(400, 6)).tolist()
    write_jsonl(folder / "pairs/0.jsonl", [{"pos": some[0], "neg": some[1:]} for some in drawn])
    catalog = Catalog(folder / "catalog.duckdb")
    catalog.build(folder / "parquet", tokens="ids", workers=1)
    catalog.build(folder / "zst", tokens="ids", sidecar={"score": folder / "scores"}, workers=1)
    catalog.build(folder / "pairs", workers=1)
    return catalog


@pytest.fixture
def limit(monkeypatch, tmp_path_factory):
    """Sets the limit of a new, empty cache."""

    def set_to(size):
        monkeypatch.setenv("SHARDCAT_CACHE", str(tmp_path_factory.mktemp("small")))
        monkeypatch.setenv("SHARDCAT_CACHE_LIMIT", str(int(size)))

    return set_to


@pytest.fixture
def decoded(monkeypatch):
    """The path of each piece that this process has decoded."""
    paths, real = [], ShardFile.batches_from
    monkeypatch.setattr(
        ShardFile, "batches_from", lambda self, *a: paths.append(self.file.path) or real(self, *a)
    )
    return paths


def select(corpus, where="dataset = 'parquet'", columns="sample_id"):
    return corpus.manifest(f"SELECT {columns} FROM samples WHERE {where}", "m")


def held():
    """The bytes of the cache's entries, with those that are deleted but mapped here."""
    folder = Path(os.environ["SHARDCAT_CACHE"], "entries")
    maps = Path("/proc/self/maps").read_text() if os.path.exists("/proc/self/maps") else ""
    assert not re.search(rf"{re.escape(str(folder))}.*\(deleted\)", maps)
    while True:  # Until no file changes or goes during the count.
        try:
            sizes = {path: path.stat().st_size for path in folder.glob("*")}
        except FileNotFoundError:
            continue
        if all(size_now(path) == size for path, size in sizes.items()):
            return sum(sizes.values())


def size_now(path):
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None


def watched(batches):
    found = []
    for batch in batches:
        assert held() <= int(os.environ["SHARDCAT_CACHE_LIMIT"])
        found.append(plain(batch))
    return found


def assert_same_under(limit, size, make):
    limit(1e9)
    expected = plain(list(make()))
    limit(size)
    assert watched(make()) == expected
    return expected


@pytest.mark.parametrize("shuffle", SHUFFLES, ids=str)
def test_any_shuffle_of_a_mix(corpus, limit, shuffle):
    manifest = select(corpus, "dataset <> 'pairs' AND n % 3 > 0", "sample_id, dataset AS component")

    def make():
        return Loader(ManifestDataset(manifest), 64, shuffle=shuffle)

    batches = assert_same_under(limit, SIZE / 3, make)
    assert all(batch["text"] == list(map(text_of, batch["n"])) for batch in batches)


@pytest.mark.parametrize("rule", [GroupBy("kind"), ByLength(4), Pack("ids", 16)], ids=str)
def test_any_batching_rule(corpus, limit, rule):
    manifest = select(corpus, "dataset = 'zst'", "sample_id, tokens, kind")
    size = 60_000 if isinstance(rule, Pack) else SIZE / 3
    options = {"shuffle": Stream(2), "batching": rule}
    assert_same_under(limit, size, lambda: Loader(ManifestDataset(manifest), 64, **options))


@pytest.mark.parametrize("options", [{"num_workers": 1}, {"num_workers": 2, "collate_fn": list}])
def test_workers_and_epochs_without_a_pause(corpus, limit, options):
    manifest = select(corpus, "dataset = 'parquet' ORDER BY hash(n)")

    def make():
        return islice(Loader(ManifestDataset(manifest), 100, **options).endless(), 60)

    assert_same_under(limit, SIZE / 2, make)


def test_a_run_that_changes_its_batch_size_and_skips(corpus, limit):
    def changing():
        loader = Loader(ManifestDataset(path), 16, shuffle=Stream(2))
        for step, batch in enumerate(islice(loader.endless(), 130)):
            loader.set_batch_size({20: 64, 60: 24}.get(step, loader.batch_size))
            loader.skip(30 * (step == 40))
            yield batch

    path = select(corpus)
    assert_same_under(limit, SIZE / 3, changing)


def test_stock_dataloaders(corpus, limit):
    manifest = select(corpus)

    def planned():
        dataset = ManifestDataset(manifest, columns=["text"])
        sampler = BatchSampler(dataset, 50, shuffle=True)
        return DataLoader(dataset, batch_sampler=sampler, num_workers=2)

    def unplanned():
        order = np.random.default_rng(0).permutation(SHARDS * ROWS)[:300].tolist()
        return DataLoader(ManifestDataset(manifest, columns=["text"]), 50, sampler=order)

    assert_same_under(limit, SIZE / 2, planned)
    assert_same_under(limit, SIZE / 8, unplanned)


def test_random_negatives(corpus, limit):
    query = "SELECT sample_id, pos, neg FROM by_dataset.pairs"
    manifest = corpus.manifest(query, "m", ref=["pos=parquet.n", "neg=parquet.n"])

    def make():
        dataset = ManifestDataset(manifest, refs={"neg": Pick(2, random=True)})
        return islice(Loader(dataset, 20, shuffle=True).endless(), 30)

    assert_same_under(limit, SIZE / 5, make)


def test_a_state_goes_on_under_another_limit(corpus, limit):
    manifest = select(corpus)
    loader = Loader(ManifestDataset(manifest), 100, shuffle=True)
    list(islice(loader, 7))
    state, expected = loader.state_dict(), plain(list(loader))

    limit(SIZE / 4)
    loader = Loader(ManifestDataset(manifest), 100, shuffle=True)
    loader.load_state_dict(state)

    assert watched(loader) == expected


def test_loaders_of_different_data_share_one_limit(corpus, limit):
    manifests = [
        corpus.manifest(f"{EVERYTHING} WHERE dataset = '{name}' AND n < 1200", name)
        for name in ("parquet", "zst")
    ]

    def make():
        each = (Loader(ManifestDataset(m), 50, shuffle=Stream(1)) for m in manifests)
        return zip(*each, strict=True)

    assert_same_under(limit, SIZE / 3, make)


def test_not_even_a_batch_has_room(corpus, limit, caplog):
    manifest = select(corpus, "dataset = 'zst' AND n < 300")
    assert_same_under(limit, 20_000, lambda: Loader(ManifestDataset(manifest), 100))
    assert "not one batch has room" in caplog.text


def test_columns_of_any_type_whose_shards_differ(cat, limit):
    for shard in range(6):
        rows = range(shard * 90, (shard + 1) * 90)
        columns = {
            "text": [None if n % 7 == 0 else text_of(n) for n in rows],
            "flag": [n % 3 == 0 for n in rows],
            "word": pa.array([f"w{n % 4 + shard}" for n in rows]).dictionary_encode(),
            "size": pa.array(rows, pa.int64() if shard % 2 else pa.int32()),
            "pair": [{"a": n, "b": [str(n)] * (n % 3)} for n in rows],
            "vector": pa.array([[n, 0.5] for n in rows], pa.list_(pa.float32(), 2)),
        }
        late = {"late": list(map(str, rows))} if shard > 2 else {}
        write_parquet(f"data/{shard}.parquet", columns | late, row_group_size=40)
    cat.build("data")
    manifest = cat.manifest(f"{EVERYTHING} WHERE size % 5 > 1", "m")

    def make():
        return Loader(ManifestDataset(manifest), 16, shuffle=True, collate_fn=list)

    for row in (row for batch in assert_same_under(limit, 150_000, make) for row in batch):
        n = row["size"]
        assert row["word"] == f"w{n % 4 + n // 90}"
        assert (row["flag"], row["vector"], row["pair"]["a"]) == (n % 3 == 0, [n, 0.5], n)
        assert row["late"] == (str(n) if n >= 270 else None)


def test_one_file_far_larger_than_the_limit(cat, limit):
    write_jsonl("data/all.jsonl.gz", [{"text": text_of(n)} for n in range(2000)])
    cat.build("data")
    limit(500_000)
    batches = watched(Loader(dataset_of(cat), 100))
    assert [text for batch in batches for text in batch["text"]] == list(map(text_of, range(2000)))
    assert dataset_of(cat)[1234]["text"] == text_of(1234)
    assert held() <= 500_000


def test_selected_rows_are_far_larger_than_their_shards_mean(cat, limit):
    for shard in range(8):
        rows = [{"n": n, "text": text_of(shard) * 20 * (n < 10)} for n in range(200)]
        write_parquet(f"data/{shard}.parquet", rows)
    cat.build("data")
    manifest = cat.manifest(f"{EVERYTHING} WHERE n < 10", "m")
    assert_same_under(limit, 600_000, lambda: Loader(ManifestDataset(manifest), 4, shuffle=True))


@pytest.mark.parametrize("name", ["parquet", "zst"])
def test_only_the_selected_rows_and_columns_are_kept(corpus, name):
    manifest = select(corpus, f"dataset = '{name}' AND n % 10 = 0")
    list(Loader(ManifestDataset(manifest, columns=["n"]), 64))
    small = held()
    list(Loader(ManifestDataset(manifest, columns=["text"]), 64))
    assert small < SIZE / 100
    assert SIZE / 10 < held() - small < 1.2 * SIZE / 10


@pytest.mark.parametrize(("shuffle", "part", "passes"), [(True, 4, 9), (Stream(2), 8, 1)], ids=str)
def test_passes_are_few_and_are_announced(corpus, limit, decoded, caplog, shuffle, part, passes):
    manifest = select(corpus)
    limit(1.1 * SIZE / part)

    list(Loader(ManifestDataset(manifest), 20, shuffle=shuffle))

    assert SHARDS <= len(decoded) <= passes * SHARDS
    [line] = caplog.messages
    said = float(re.search(r"about ([\d.]+) pass", line)[1])
    assert said == pytest.approx(len(decoded) / SHARDS, rel=0.15)


@pytest.mark.parametrize("shuffle", [True, Stream()], ids=str)
def test_the_advised_window_decodes_each_shard_once(corpus, limit, decoded, caplog, shuffle):
    manifest = select(corpus)
    limit(SIZE / 5)
    next(iter(Loader(ManifestDataset(manifest), 20, shuffle=shuffle)))
    window = int(re.search(r"With shuffle=loaders.Stream\((\d+)\)", caplog.text)[1])
    run("cache", "clear").ok()
    decoded.clear()

    list(Loader(ManifestDataset(manifest), 20, shuffle=Stream(window)))

    assert len(decoded) == SHARDS


def test_where_no_window_fits_the_refusal_names_a_limit(corpus, limit, decoded, monkeypatch):
    manifest = select(corpus)
    limit(SIZE / SHARDS)
    monkeypatch.setenv("SHARDCAT_MAX_PASSES", "5")
    with pytest.raises(ShardcatError) as refusal:
        Loader(ManifestDataset(manifest), 20, shuffle=True)

    monkeypatch.setenv("SHARDCAT_CACHE_LIMIT", re.search("From (.+?),", str(refusal.value))[1])
    list(Loader(ManifestDataset(manifest), 20, shuffle=Stream(1)))

    assert len(decoded) == SHARDS


def test_what_fits_is_decoded_once_in_silence(corpus, decoded, caplog):
    manifest = select(corpus)
    for _ in range(2):
        list(Loader(ManifestDataset(manifest), 20, shuffle=True))
    assert (len(decoded), caplog.messages) == (SHARDS, [])


@pytest.mark.parametrize("kind", [Loader, BatchSampler])
def test_too_many_passes(corpus, limit, monkeypatch, caplog, kind):
    manifest = select(corpus, "dataset = 'parquet' ORDER BY hash(n)")
    limit(SIZE / 4)
    kind(ManifestDataset(manifest), 50, shuffle=True)
    monkeypatch.setenv("SHARDCAT_MAX_PASSES", "5")
    remedy = r"Stream\(\d+\).*SHARDCAT_CACHE_LIMIT to .*export.*SHARDCAT_MAX_PASSES"

    with pytest.raises(ShardcatError, match=remedy):
        kind(ManifestDataset(manifest), 50, shuffle=True)
    assert len(list(kind(ManifestDataset(manifest), 50))) == 48
    assert re.search(remedy, caplog.text)


def test_a_machine_decodes_only_its_own_lane(corpus, decoded):
    dataset = ManifestDataset(select(corpus))
    list(Loader(dataset, 10, shuffle=Stream(2, 4), rank=1, world_size=4))
    assert len(decoded) == SHARDS // 4


RANKS = """
import json, multiprocessing, os, sys
import loaders
from loaders.read.shard_file import ShardFile

def train(rank):
    real, decoded, rows = ShardFile.batches_from, [], []
    ShardFile.batches_from = lambda *a: decoded.append(1) or real(*a)
    dataset = loaders.ManifestDataset("m")
    for batch in loaders.Loader(dataset, 20, shuffle=True, rank=rank, world_size=2):
        rows += zip(batch["n"].tolist(), batch["text"])
        step.wait(60)
    return len(decoded), rows

os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
context = multiprocessing.get_context("fork")
step = context.Barrier(2)
with context.Pool(2) as pool:
    json.dump(pool.map(train, range(2), 1), sys.stdout)
"""


def test_ranks_of_a_machine_share_the_decoding(corpus, limit):
    select(corpus)
    limit(1.1 * SIZE / 4)

    outcome = run_python("-c", RANKS)

    counts, rows = zip(*json.loads(outcome.ok()), strict=True)
    assert sorted(rows[0] + rows[1]) == [[n, text_of(n)] for n in range(SHARDS * ROWS)]
    assert sum(counts) <= 10 * SHARDS
    assert outcome.stderr.count("passes of decoding") == 1


def train_beside_others(path, rank, options, step, results):
    os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    loader, seen, most = (
        Loader(ManifestDataset(path), 20, rank=rank, world_size=2, **options),
        [],
        0,
    )
    for batch in loader:
        batch = as_columns(batch) if isinstance(batch, list) else batch
        assert batch["text"] == list(map(text_of, plain(batch["n"])))
        seen, most = seen + plain(batch["n"]), max(most, held())
        step.wait(60)
    loader.close()
    results.put((path, seen, most))


def as_columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_two_jobs_of_two_ranks_share_a_small_cache(corpus, limit):
    jobs = {
        "parquet": {"shuffle": True},
        "zst": {"shuffle": Stream(2), "num_workers": 1, "collate_fn": list},
    }
    limit(SIZE / 2)
    forks = multiprocessing.get_context("fork")
    results, ranks = forks.Queue(), []
    for name, options in jobs.items():
        corpus.manifest(f"{EVERYTHING} WHERE dataset = '{name}'", name)
        step = forks.Barrier(2)
        for rank in range(2):
            arguments = name, rank, options, step, results
            ranks.append(forks.Process(target=train_beside_others, args=arguments))
    for rank in ranks:
        rank.start()

    found = [results.get(timeout=100) for _ in ranks]

    for name in jobs:
        seen = [n for path, some, _ in found if path == name for n in some]
        assert sorted(seen) == list(range(SHARDS * ROWS))
    # The description of a window is kept even where it has no room.
    assert max(most for *_, most in found) <= SIZE / 2 + 4 * 4096
    for rank in ranks:
        rank.join()


@pytest.mark.parametrize("clear", [Cache.clear, lambda cache: shutil.rmtree(cache.folder, True)])
def test_clearing_the_cache_in_mid_run_costs_little(corpus, limit, decoded, clear):
    manifest = select(corpus)
    limit(SIZE / 2)
    expected = plain(list(Loader(ManifestDataset(manifest), 20, shuffle=True)))
    undisturbed = len(decoded)
    limit(SIZE / 2)
    decoded.clear()
    batches = iter(Loader(ManifestDataset(manifest), 20, shuffle=True))

    found = list(islice(batches, 10))
    clear(Cache())

    assert plain(found + list(batches)) == expected
    assert len(decoded) <= undisturbed + 2 * SHARDS


@pytest.mark.parametrize("size", [10 * SIZE, SIZE / 2])
@pytest.mark.parametrize("damage", ["overwrite", "truncate"])
def test_entry_that_changes_in_mid_run_is_made_again(corpus, limit, monkeypatch, size, damage):
    monkeypatch.setattr("loaders.read.files.RECHECK_SECONDS", 0)
    manifest = select(corpus)
    limit(size)
    batches = iter(Loader(ManifestDataset(manifest), 20, shuffle=True))
    found = list(islice(batches, 10))
    wait_until_filled()

    for path in Path(os.environ["SHARDCAT_CACHE"], "entries").glob("*.batches"):
        assert not path.stat().st_mode & 0o222
        path.chmod(0o644)
        with path.open("r+b") as file:
            file.write(b"x" * path.stat().st_size) if damage == "overwrite" else file.truncate(100)

    found += batches
    assert all(batch["text"] == list(map(text_of, batch["n"])) for batch in found)
    assert sorted(n for batch in found for n in batch["n"].tolist()) == list(range(SHARDS * ROWS))


def wait_until_filled():
    folder, before = Path(os.environ["SHARDCAT_CACHE"], "entries"), None
    while (now := set(folder.glob("*"))) != before or any(p.suffix != ".batches" for p in now):
        before = now
        time.sleep(0.2)


@pytest.mark.parametrize(
    ("size", "where"), [(10 * SIZE, "true"), (10 * SIZE, "n % 2 = 0"), (SIZE / 2, "true")]
)
def test_first_batch_of_a_long_manifest_waits_for_no_scan(
    corpus, limit, decoded, monkeypatch, size, where
):
    def scan(self, copy, go_on=None, real=Copies.rows_of):
        assert has_first_batch.wait(20)
        return real(self, copy)

    has_first_batch, manifest = (
        threading.Event(),
        select(corpus, f"dataset = 'parquet' AND {where}"),
    )
    expected = plain(list(Loader(ManifestDataset(manifest), 20, shuffle=Stream(2))))
    monkeypatch.setattr(Copies, "rows_of", scan)
    monkeypatch.setattr("loaders.read.stage.copies._SLOW_TO_LIST", 0)
    monkeypatch.setattr("loaders.read.stage.cutting._FIRST_PIECES", 4)
    limit(size)
    decoded.clear()

    batches = iter(Loader(ManifestDataset(manifest), 20, shuffle=Stream(2)))
    first = next(batches)
    has_first_batch.set()

    assert plain([first, *batches]) == expected
    assert len(decoded) == SHARDS
