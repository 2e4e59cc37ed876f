"""Before the first batch, nothing is decoded that the build has, and little of a long piece."""

import os
import random
from itertools import islice
from pathlib import Path

import pytest

from catalog.build import leaving
from catalog.jobs import pool
from loaders import Loader, ShardcatError
from loaders.formats import parquet
from loaders.read.shard_file import ShardFile
from loaders.read.stage import cutting
from loaders.read.stage.cache_window import CacheWindow
from loaders.storage.cache import Cache
from tests.support import dataset_of, write_bytes, write_jsonl, write_parquet

ROWS = 2000
TEXTS = [random.Random(n).randbytes(200).hex() for n in range(ROWS)]
TABLE = [{"n": n, "text": text} for n, text in enumerate(TEXTS)]


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(leaving, "_LEAST_BYTES", 1000)
    monkeypatch.setattr(leaving, "_LEAST_FILE_BYTES", 1000)
    monkeypatch.setattr(leaving, "_HELD_BYTES", 30_000)
    monkeypatch.setattr(pool, "_RANGE_BYTES", 1000)
    monkeypatch.setattr(parquet, "_PIECE_BYTES", 100_000)
    monkeypatch.setattr(parquet, "_BATCH_BYTES", 10_000)
    monkeypatch.setattr(cutting, "_EARLY_BYTES", 40_000)


@pytest.fixture
def decoded(monkeypatch):
    """The rows of each batch that a reader in this process has decoded."""
    counts, real = [], ShardFile.batches_from

    def counting(*arguments):
        for start, batch in real(*arguments):
            counts.append(len(batch))
            yield start, batch

    monkeypatch.setattr(ShardFile, "batches_from", counting)
    return counts


def epoch(dataset, **options):
    batches = Loader(dataset, 50, **options)
    return [pair for b in batches for pair in zip(b["n"].tolist(), b["text"], strict=True)]


def in_cache():
    return list(Path(os.environ["SHARDCAT_CACHE"]).glob("entries/*"))


@pytest.mark.parametrize("ending", ["parquet", "jsonl.gz"])
@pytest.mark.parametrize(("shards", "workers"), [(1, 1), (1, 2), (4, 1)])
def test_any_selection_reads_what_the_build_left(cat, decoded, ending, shards, workers):
    for shard in range(shards):
        path, rows = f"data/year={shard}/a.{ending}", TABLE[shard::shards]
        write_parquet(path, rows, row_group_size=90) if "p" in ending else write_jsonl(path, rows)
    cat.build("data", workers=workers)
    assert sorted(epoch(dataset_of(cat), shuffle=True)) == list(enumerate(TEXTS))
    some = dataset_of(cat, "SELECT sample_id FROM by_dataset.data WHERE n % 7 = 0 ORDER BY n")
    assert epoch(some) == list(enumerate(TEXTS))[::7]
    assert decoded == []


def test_worker_processes_leave_files_of_a_megabyte_and_no_smaller_ones(cat, decoded):
    write_parquet("data/large.parquet", TABLE * 2, compression="none", use_dictionary=False)
    write_parquet("data/large2.parquet", TABLE * 2, compression="none", use_dictionary=False)
    write_parquet("data/small.parquet", TABLE[:9])
    cat.build("data", workers=2)
    assert len(epoch(dataset_of(cat))) == 4 * ROWS + 9
    assert decoded == [9]


def test_a_corpus_that_might_not_fit_is_left_out_and_evicts_nothing(cat, monkeypatch):
    monkeypatch.setenv("SHARDCAT_CACHE_LIMIT", "5MB")
    write_parquet("small/a.parquet", TABLE[:100])
    cat.build("small")
    before = in_cache()
    write_parquet("data/a.parquet", TABLE)
    cat.build("data")
    assert in_cache() == before != []


def test_a_file_that_grows_past_its_share_leaves_nothing(cat, monkeypatch):
    monkeypatch.setenv("SHARDCAT_CACHE_LIMIT", "2MB")
    write_jsonl("data/a.jsonl.gz", [{"n": n, "text": "ab" * 200} for n in range(ROWS)])
    assert cat.build("data").rows == ROWS
    assert (in_cache(), Cache().usage()) == ([], (0, 0))


def test_a_bad_file_leaves_nothing(cat):
    whole = write_jsonl("data/a.jsonl.gz", TABLE * 8).read_bytes()
    Path("data/a.jsonl.gz").write_bytes(whole[:-9])
    with pytest.raises(ShardcatError, match="cut short"):
        cat.build("data")
    assert in_cache() == []


def test_a_cache_that_cannot_be_used_does_not_stop_a_build(cat, monkeypatch):
    write_bytes(Path(os.environ["SHARDCAT_CACHE"], "entries"), b"no folder")
    write_parquet("data/a.parquet", TABLE)
    assert cat.build("data").rows == ROWS
    monkeypatch.setenv("SHARDCAT_CACHE_LIMIT", "1GB")
    assert cat.build("data", name="again").rows == ROWS


def test_a_rewritten_file_is_not_read_from_what_the_last_build_left(cat):
    for rows in TABLE, TABLE[::-1]:
        write_jsonl("data/a.jsonl.gz", rows)
        cat.build("data")
    assert epoch(dataset_of(cat)) == list(enumerate(TEXTS))[::-1]


@pytest.fixture
def one_group(cat):
    write_parquet("data/a.parquet", TABLE)
    cat.build("data")
    Cache().clear()
    return dataset_of(cat)


def test_the_first_batches_need_only_the_start_of_a_row_group(one_group, decoded, monkeypatch):
    jobs = CacheWindow.jobs
    # The whole piece never arrives.
    monkeypatch.setattr(CacheWindow, "jobs", lambda w, go_on: jobs(w, go_on) if w.cut else iter(()))
    batches = list(islice(Loader(one_group, 10), 5))
    assert [text for batch in batches for text in batch["text"]] == TEXTS[:50]
    assert 50 <= sum(decoded) < ROWS / 10


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_early_start_changes_no_batch_and_costs_little(one_group, decoded, shuffle):
    first = epoch(one_group, shuffle=shuffle)
    assert ROWS <= sum(decoded) <= (1 if shuffle else 1.1) * ROWS
    assert first == epoch(one_group, shuffle=shuffle)
    assert sorted(first) == list(enumerate(TEXTS))
