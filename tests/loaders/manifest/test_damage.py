"""A damaged manifest gives its true rows or a ShardcatError, and `verify` finds the damage."""

import gzip
import random
import shutil
import struct
import traceback
from pathlib import Path

import pyarrow as pa
import pytest

from catalog import Catalog
from loaders import GroupBy, Loader, ManifestDataset, ShardcatError, Shards
from tests.support import (
    CHECKOUT,
    overwrite_keeping_time,
    plain,
    read_all,
    run,
    write_arrow,
    write_jsonl,
    write_tar,
)

NESTED = """
    SELECT sample_id, if(n % 3 = 0, NULL, 'row ' || n) AS note, range(n % 4) AS steps,
        {'a': n, 'b': ['x', NULL]} AS inner_, n % 2 = 0 AS even,
        ['low', 'high'][n % 2 + 1]::ENUM('low', 'high') AS level
    FROM by_dataset.numbers
"""
# Above the size that is checked whole when it is opened.
LARGE = f"""
    SELECT *, repeat(md5(rowid_::TEXT), 800) AS long, range(rowid_, rowid_ + 600) AS ids,
        [repeat(md5(rowid_::TEXT), 300)] AS texts, rowid_ // 60 AS stage
    FROM (SELECT *, row_number() OVER (ORDER BY sample_id) AS rowid_ FROM ({NESTED}))
"""
QUERIES = {
    "plain": "SELECT sample_id FROM by_dataset.numbers",
    "offsets": "SELECT sample_id FROM samples WHERE dataset <> 'numbers'",
    "staged": "SELECT sample_id, n // 50 AS stage, n % 2 AS component FROM by_dataset.numbers",
    "nested": NESTED,
    "large": LARGE,
}
KINDS = [*QUERIES, "references", "selected", "mixed"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    for shard in range(3):
        write_arrow(folder / f"numbers/{shard}.arrow", {"n": range(40 * shard, 40 * shard + 40)})
    lines = [{"n": n, "text": "x" * n, "source": "ab"[n % 2]} for n in range(30)]
    write_jsonl(folder / "lines/a.jsonl", lines)
    write_tar(folder / "tars/a.tar", {f"{n}.txt": "y" * n for n in range(1, 20)})
    with Catalog(folder / "catalog.duckdb") as cat:
        for name in ("numbers", "lines", "tars"):
            cat.build(folder / name)
        for name, sql in QUERIES.items():
            cat.manifest(sql, folder / name)
        pairs = "SELECT sample_id, n % 30 AS one, [1, n % 7] AS many FROM by_dataset.numbers"
        cat.manifest(pairs, folder / "references", ref=["one=lines.n", "many=lines.n"])
        cat.select(folder / "selected", rows=50)
        cat.mix({folder / "plain": 1, folder / "offsets": 1}, folder / "mixed")
    return folder


def readings(path):
    """Ways to read a manifest that between them use each of its parts."""

    def epoch(**options):
        columns = {"columns": ["source", "shard"]} if options else {}
        dataset = ManifestDataset(path, **columns)
        loader = Loader(dataset, 16, **{"shuffle": True} | options, collate_fn=list)
        return repr(plain(list(loader)))

    return [epoch, lambda: epoch(shuffle=Shards()), lambda: epoch(batching=GroupBy("source"))]


def flipped(content, bit, path):
    damaged = bytearray(content)
    damaged[bit // 8] ^= 1 << bit % 8
    path.unlink(missing_ok=True)
    path.write_bytes(damaged)


def is_refused_by_verify(cat, path):
    try:
        return not cat.verify(path, workers=1).ok
    except ShardcatError:
        return True


@pytest.mark.parametrize("kind", KINDS)
def test_flipped_bit_is_refused_or_harmless(cat, folder, kind):
    good, path = (folder / kind).read_bytes(), folder / f"{kind}.damaged"
    expected, draws = [read() for read in readings(folder / kind)], random.Random(kind)
    bits = 8 * len(good)
    # The ends hold what Arrow parses, and are a tiny part of a large file.
    places = [range(bits), range(8_000), range(bits - 16_000, bits), range(bits - 80, bits)]
    for bit in (
        bit for place in places for bit in draws.sample(place, 10 if kind == "large" else 40)
    ):
        flipped(good, bit, path)
        for read, right in zip(readings(path), expected, strict=True):
            try:
                assert read() == right, f"bit {bit}"
            except ShardcatError as error:
                assert path.name in str(error)
                traceback.TracebackException.from_exception(error, capture_locals=True)
        assert is_refused_by_verify(cat, path), f"bit {bit}"


@pytest.mark.parametrize("name", ["long", "ids", "texts"])
def test_large_manifest_is_checked_as_it_is_read(cat, folder, name):
    good, path = (folder / "large").read_bytes(), folder / f"{name}.damaged"
    content = pa.py_buffer(good)
    values = pa.ipc.open_file(content).get_batch(0)[name].buffers()[-1]
    flipped(good, 8 * (values.address - content.address + values.size // 2), path)

    assert [row["n"] for row in read_all(ManifestDataset(path, columns=["n"]))] == list(range(120))
    with pytest.raises(ShardcatError, match="is damaged: the block at byte"):
        list(Loader(ManifestDataset(path, columns=[name]), 8, on_error="replace"))
    assert "does not match its checksum" in cat.verify(path).problems[0]


def test_numbers_are_checked_up_to_the_edges_of_blocks(cat, numbers):
    sql = "SELECT sample_id, at_ FROM samples, range(300_000) t(at_) WHERE n = 0 ORDER BY at_"
    good = cat.manifest(sql, "m").path.read_bytes()
    first = good.index(struct.pack("<qq", 100_000, 100_001))
    edge = first + -first % (16 << 10)
    for byte in (edge - 1, edge):
        flipped(good, 8 * byte, Path("damaged"))
        dataset = ManifestDataset("damaged")
        assert dataset[10_000]["at_"] == 10_000
        with pytest.raises(ShardcatError, match="is damaged"):
            dataset[100_000 + (byte - first) // 8]


def test_any_arrow_reader_opens_a_manifest(folder):
    table = pa.ipc.open_file(folder / "nested").read_all()
    table.validate(full=True)
    assert table["note"].to_pylist()[:3] == [None, "row 1", "row 2"]


@pytest.fixture
def version_1(tmp_path):
    shutil.copytree(CHECKOUT / "tests/stored/v1", tmp_path, dirs_exist_ok=True)
    Path("catalog.duckdb").write_bytes(gzip.decompress(Path("catalog.duckdb.gz").read_bytes()))


@pytest.mark.parametrize("sample", [(1 << 32) + 4, (1 << 32) + (1 << 30), 77 << 32, 3, -2])
def test_version_1_row_outside_its_shard_is_refused(version_1, sample):
    old, new = (struct.pack("<q", n) for n in ((1 << 32) + 2, sample))
    overwrite_keeping_time("plain.manifest", old, new)

    with pytest.raises(ShardcatError, match=f"lists the sample {sample}, which is in none"):
        read_all(ManifestDataset("plain.manifest"))
    assert "is damaged" in run("show", "plain.manifest").failed()


def test_verify_recomputes_a_version_1_fingerprint(cat, version_1):
    old, new = (struct.pack("<q", (1 << 32) + row) for row in (2, 3))
    overwrite_keeping_time("plain.manifest", old, new)

    assert "do not match its fingerprint" in cat.verify("plain.manifest").problems[0]


@pytest.mark.parametrize("name", ["@stratum", "@rank", "@size", "@member", "stage"])
def test_verify_checks_a_version_1_shuffle_index(cat, version_1, name):
    good = Path("staged.manifest").read_bytes()
    content = pa.py_buffer(good)
    start = pa.ipc.open_file(content).get_batch(0)[name].buffers()[1].address - content.address
    for bit in random.Random(0).sample(range(16 * 32), 40):
        flipped(good, 8 * start + bit, Path("damaged"))
        assert not cat.verify("damaged").ok, f"bit {bit}"
