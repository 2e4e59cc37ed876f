"""Pack shuffles, mixes and deals sequences. Every token here is a number of its own."""

import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest

from catalog import Catalog
from loaders import Blocks, Loader, ManifestDataset, Pack, Shards, Stream
from loaders.order.batching.interleave import Interleaver
from loaders.read.shard_file import ShardFile
from tests.support import write_parquet

SOURCE = 1_000_000
"""Source n has the tokens from n times this on."""
SHUFFLES = [False, True, Shards(), Blocks(10, 2), Stream(2), Stream(2, lanes=2), Stream(1, lanes=4)]


def write_source(folder, source, shards, rows, longest):
    draw, start = random.Random(source), source * SOURCE
    for shard in range(shards):
        lengths = [draw.randrange(longest) for _ in range(rows)]
        ids = [list(range(start, start := start + length)) for length in lengths]
        write_parquet(folder / f"{shard:02}.parquet", {"ids": ids})
    return list(range(source * SOURCE, start))


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """The folder of the manifests, and the tokens of `web`, `books` and `code`."""
    folder, tokens = tmp_path_factory.mktemp("corpus"), {}
    cat = Catalog(folder / "catalog.duckdb")
    shapes = {"web": (32, 30, 12), "books": (2, 2, 600), "code": (3, 10, 20)}
    for source, (name, shape) in enumerate(shapes.items(), 1):
        tokens[name] = write_source(folder / name, source, *shape)
        cat.build(folder / name, tokens="ids", workers=1)
    everything = "SELECT sample_id, tokens, {} FROM samples ORDER BY {}"
    for name, (columns, order) in {
        "plain": ("dataset AS name", "sample_id"),
        "mixed": ("dataset AS component", "hash(sample_id)"),
        "in_turn": ("dataset AS component", "sample_id"),
        "returning": ("dataset = 'books' AS stage", "sample_id"),
        "alternating": ("sample_id % 2 AS stage", "sample_id"),
        "staged": ("dataset AS component, dataset = 'code' AS stage", "stage, hash(sample_id)"),
    }.items():
        cat.manifest(everything.format(columns, order), folder / f"{name}.manifest")
    for name in shapes:
        cat.manifest(
            f"SELECT sample_id, tokens FROM by_dataset.{name}", folder / f"{name}.manifest"
        )
    return cat, tokens


def loader_of(corpus, name, size=8, **options):
    dataset = ManifestDataset(corpus[0].path.with_name(f"{name}.manifest"), columns=["ids"])
    return Loader(dataset, size, batching=Pack("ids", 16), **options)


def sequences(batches):
    return [tuple(ids) for batch in batches for ids in batch["ids"].tolist()]


def tokens_in(found):
    return sorted(token for ids in found for token in ids if token)


@pytest.mark.parametrize("shuffle", SHUFFLES, ids=str)
@pytest.mark.parametrize("name", ["plain", "mixed", "staged"])
def test_each_epoch_has_each_token_once_in_as_many_steps(corpus, name, shuffle):
    loader = loader_of(corpus, name, shuffle=shuffle)
    first, second = sequences(loader), sequences(loader)

    assert tokens_in(first) == tokens_in(second) == tokens_in(corpus[1].values())
    assert len(first) == len(second)
    assert (set(first) == set(second)) == (shuffle is False)
    assert sum(ids.count(0) for ids in first) < 16 * 3


@pytest.mark.parametrize("shuffle", SHUFFLES, ids=str)
def test_other_ranks_and_batch_sizes_go_on_with_the_rest(corpus, shuffle):
    loader = loader_of(corpus, "mixed", shuffle=shuffle)
    seen = sequences(islice(loader, 7))
    loader.set_batch_size(12)
    state, rest = loader.state_dict(), list(loader)
    ranks = [loader_of(corpus, "mixed", 3, shuffle=shuffle, rank=n, world_size=4) for n in range(4)]
    for rank in ranks:
        rank.load_state_dict(state)

    together = [
        [b for b in step if not b["is_padding"][0]] if "is_padding" in step[0] else step
        for step in zip(*ranks, strict=True)
    ]

    assert [sequences(step) for step in together] == [sequences([batch]) for batch in rest]
    assert tokens_in(seen + sequences(rest)) == tokens_in(corpus[1].values())


@pytest.mark.parametrize("shuffle", SHUFFLES[:5], ids=str)
def test_any_run_of_sequences_has_the_mixtures_shares(corpus, shuffle):
    sources = np.array(sequences(loader_of(corpus, "mixed", shuffle=shuffle)))[:, 0] // SOURCE
    for source in 1, 2, 3:
        excess = np.cumsum(np.append(0, (sources == source) - np.mean(sources == source)))
        assert np.ptp(excess) <= 2


@pytest.mark.parametrize(("name", "order"), [("in_turn", [1, 2, 3]), ("staged", [3])])
def test_stages_and_components_that_follow_one_another_stay_so(corpus, name, order):
    found = sequences(loader_of(corpus, name, shuffle=True))
    sources = [ids[0] // SOURCE for ids in found]
    count = sum(source in order for source in sources)
    assert sources[-count:] == sorted(source for source in sources if source in order)


def test_a_stage_that_comes_back_does_so_unless_stages_alternate_row_by_row(corpus):
    sources = [ids[0] // SOURCE for ids in sequences(loader_of(corpus, "returning", shuffle=True))]

    assert sources == sorted(sources)
    assert sum(ids.count(0) for ids in sequences(loader_of(corpus, "alternating"))) < 2 * 16


def test_a_single_row_does_not_mingle_the_components_around_it(corpus):
    sql = """
        SELECT sample_id, tokens, dataset AS component FROM samples
        QUALIFY dataset != 'books' OR sample_id = min(sample_id) OVER (PARTITION BY dataset)
        ORDER BY sample_id"""
    corpus[0].manifest(sql, corpus[0].path.with_name("single.manifest"))
    sources = [ids[0] // SOURCE for ids in sequences(loader_of(corpus, "single", shuffle=True))]

    assert set(sources[sources.index(3) :]) == {3}


def test_a_subclass_of_stream_orders_as_stream_does(corpus):
    class Mine(Stream):
        pass

    mine, stock = (loader_of(corpus, "web", shuffle=kind(2)) for kind in (Mine, Stream))
    assert sequences(mine) == sequences(stock)


def test_a_repeat_begins_only_when_the_pass_before_is_over(corpus):
    cat, tokens = corpus
    inputs = {cat.path.with_name(f"{name}.manifest"): 1 for name in ("web", "code")}
    cat.mix(inputs, cat.path.with_name("repeats.manifest"), unit="tokens", size="longest")
    found = sequences(loader_of(corpus, "repeats", shuffle=True))
    code = [token for ids in found for token in ids if token // SOURCE == 3]

    assert len(code) > 3 * len(tokens["code"])
    for start in range(0, 3 * len(tokens["code"]), len(tokens["code"])):
        assert sorted(code[start:][: len(tokens["code"])]) == tokens["code"]


def test_a_lane_decodes_its_own_shards_once(corpus, monkeypatch):
    decoded, real = [], ShardFile.batches_from

    def counted(self, *arguments):
        decoded.append(self.file.path)
        return real(self, *arguments)

    monkeypatch.setattr(ShardFile, "batches_from", counted)
    list(loader_of(corpus, "web", 2, shuffle=Stream(2, lanes=4), rank=1, world_size=4))

    assert max(Counter(decoded).values()) == 1
    assert 8 <= len(decoded) <= 10


@pytest.mark.parametrize("seed", range(30))
def test_interleaving_is_a_permutation_within_lanes_and_even(seed):
    draw = random.Random(seed)
    sizes = [draw.choice([0, 1, 3, 40, 300]) for _ in range(draw.randint(1, 30))] + [5]
    streams, lanes = np.cumsum([0, *sizes]), draw.choice([1, 1, 3, 8])
    places = np.arange(streams[-1])

    units = Interleaver(streams, np.array([0, len(sizes)]), lanes).units(places)

    assert sorted(units) == list(places)
    assert (units % lanes == places % lanes).all()
    owners = streams.searchsorted(units, "right") - 1
    for stream, size in enumerate(sizes):
        excess = np.cumsum(np.append(0, (owners == stream) - size / len(places)))
        assert np.ptp(excess) <= 2 * lanes


def test_interleaving_is_exact_past_64_bits():
    streams, start = np.array([0, 10**12 + 1, 3 * 10**12]), 2 * 10**12
    units = Interleaver(streams, np.array([0, 2]), 1).units(np.arange(start, start + 300))
    first, second = units[units < streams[1]], units[units >= streams[1]] - streams[1]
    assert set(np.diff(first)) == set(np.diff(second)) == {1}
    assert (len(first), first[0] + second[0]) == (100, start)
