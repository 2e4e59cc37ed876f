"""`--ref`: what a manifest stores for columns that point at other samples."""

import pytest

from catalog import Catalog, ShardcatError
from loaders.manifest.file import Manifest
from tests.support import fetch, run, write_arrow, write_jsonl

PAIRS = "SELECT sample_id, pos, negs FROM by_dataset.pairs"


@pytest.fixture(scope="module")
def linked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("linked")
    pages = [{"doc_id": f"d{n}", "number": n, "half": n // 2} for n in range(6)]
    write_jsonl(folder / "pages.v1" / "a.jsonl", pages[:3])
    write_jsonl(folder / "pages.v1" / "b.jsonl", pages[3:])
    pairs = {"pos": ["d0", "d4", None], "negs": [["d5", "d1", "d5", "d3"], [], None]}
    write_arrow(folder / "pairs" / "s.arrow", pairs)
    cat = Catalog(folder / "catalog.duckdb")
    cat.build(folder / "pages.v1", name="pages.v1")
    cat.build(folder / "pairs")
    return cat


@pytest.fixture(scope="module")
def ids(linked):
    """The sample id of each page."""
    return dict(fetch(linked, 'SELECT number, sample_id FROM by_dataset."pages.v1"'))


def stored(path):
    return Manifest(path).table().to_pydict()


@pytest.mark.parametrize("command", [("query", PAIRS), ("select", "--from", "pairs", "--rows", 3)])
def test_keys_become_sample_ids_in_their_lists_order(linked, ids, command):
    refs = "--ref", "pos=pages.v1.doc_id", "--ref", "negs=pages.v1.doc_id"
    run(*command, *refs, "--db", linked.path, "-o", "out.manifest").ok()

    rows = stored("out.manifest")
    assert rows["pos"] == [ids[0], ids[4], None]
    assert rows["negs"] == [[ids[5], ids[1], ids[5], ids[3]], [], []]
    manifest = Manifest("out.manifest")
    assert manifest.header.refs == ["pos", "negs"]
    assert sum(manifest.shards["referenced"].to_pylist()) > 0


@pytest.mark.parametrize(
    ("value", "ref"),
    [
        ("[{4}, {1}]", "r"),
        ("[{4}, {1}]::UBIGINT[2]", "r"),
        ("[4, 1]", "r=pages.v1.dataset_row"),
        ("['4', '1']", "r=pages.v1.number"),
    ],
)
def test_ids_row_numbers_and_keys_of_another_type(linked, ids, value, ref):
    value = value.format(*map(ids.get, range(6)))
    sql = f"SELECT sample_id, {value} AS r FROM by_dataset.pairs"
    assert stored(linked.manifest(sql, "out.manifest", ref=ref))["r"] == [[ids[4], ids[1]]] * 3


def test_references_stay_with_their_rows_through_order_and_repeats(linked, ids):
    options = {"rows": 4, "where": "pos IS NOT NULL", "shortfall": "repeat"}
    linked.select("in.manifest", from_="pairs", ref="pos=pages.v1.doc_id", **options)
    assert stored("in.manifest")["pos"] == [ids[0], ids[4]] * 2

    linked.select("out.manifest", from_="in.manifest", rows=1, by="row_idx", carry="POS")
    assert stored("out.manifest")["pos"] == [ids[4]]
    assert Manifest("out.manifest").header.refs == ["pos"]

    linked.manifest(f"{PAIRS} ORDER BY row_idx DESC", "out.manifest", ref="pos=pages.v1.doc_id")
    assert stored("out.manifest")["pos"] == [None, ids[4], ids[0]]


@pytest.mark.parametrize(
    ("value", "ref", "message"),
    [
        ("['d1', 'd9']", "r=pages.v1.doc_id", "holds d9, which is no doc_id of 'pages.v1'"),
        ("['d1', NULL]", "r=pages.v1.doc_id", "holds NULL"),
        ("'004'", "r=pages.v1.number", "holds 004"),
        ("[1]", "r=pages.v1.half", "2 rows have that half"),
        ("12", "r", "holds 12, which is no sample_id"),
        ("'d1'", "r", "not sample ids"),
        ("[[1]]", "r", "list of lists"),
        ("1", "other", "other"),
        ("1", "r=pages.v1.nope", "nope"),
        ("1", "r=nowhere.doc_id", "nowhere"),
        ("1", "r=doc_id", "COL=DATASET.KEY"),
    ],
)
def test_mistakes(linked, value, ref, message):
    sql = f"SELECT sample_id, {value} AS r FROM by_dataset.pairs"
    with pytest.raises(ShardcatError, match=message):
        linked.manifest(sql, "out.manifest", ref=ref)
