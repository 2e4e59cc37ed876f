"""What the viewer answers, beside what SQL and a Loader give."""

import base64
import html
import io
import json
import re
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import loaders
from catalog import Catalog
from tests.support import (
    CHECKOUT,
    chats,
    column,
    overwrite_keeping_time,
    write_jsonl,
    write_numbers,
    write_parquet,
    write_tar,
)
from tests.support.releases import unpack
from tests.support.stores import point_clients_at, serving
from tests.support.viewer import viewer


def text_of(markup):
    return html.unescape(re.sub("<[^>]*>", "", markup))


def ids_of(answer):
    return [int(entry["id"]) for entry in answer["entries"]]


def test_each_bar_counts_the_rows_of_its_condition(cat):
    rng, odd = np.random.default_rng(0), [float("nan"), float("inf"), -1e300, None]
    columns = {
        "tenths": np.float32(rng.integers(-30, 70, 400) / 10),
        "order": [*rng.normal(size=396), *odd],
        "size": [*np.int64(rng.lognormal(4, 2, 399)), None],
        'a "b': [["x", "it's", None, ""][n % 4] for n in range(400)],
        "items": [[n % 3, n % 2] for n in range(400)],
        "age": [*rng.integers(5, 30, 399), None],
        "flag": [n % 3 == 0 for n in range(400)],
        "when": np.datetime64("2020-01-01") + rng.integers(0, 70, 400),
    }
    write_parquet("odd/s.parquet", columns)
    cat.build("odd")
    with viewer() as running:
        spelled = {each["name"]: each["sql"] for each in running.ok("overview")["columns"]}
        scales = {c["name"]: c["scale"] for c in running.ok("charts", columns=[*columns])["charts"]}
        found = running.ok("counts", where="row_idx % 5 > 0", charts=scales)
        tame = running.ok("counts", where="row_idx % 5 > 0", charts=scales | {"order": None})
        groups = [running.ok("rows", group=name)["groups"] for name in ('a "b', "items", "when")]
    assert [name for name, scale in scales.items() if scale] == ["tenths", "order", "size", "age"]
    assert (found["rows"], found["bars"]["order"]["nans"]) == (320, 1)
    assert tame["bars"] | {"order": found["bars"]["order"]} == found["bars"]
    counts = {}
    for name, bars in found["bars"].items():
        counts |= {bar["sql"]: bar["rows"] for bar in bars.get("values", ())}
        for at, edge in list(enumerate(bars.get("edges", ())))[1:-1]:
            counts[f"{spelled[name]} >= {edge} AND NOT isnan({spelled[name]})"] = sum(
                bars["rows"][at:]
            )
            counts[f"{spelled[name]} IS NULL"] = bars["nulls"]
    for where, wanted in (
        ("row_idx % 5 > 0", counts),
        ("true", {g["sql"]: g["rows"] for each in groups for g in each}),
    ):
        each = ", ".join(f"count(*) FILTER ({condition})" for condition in wanted)
        assert column(cat, f"SELECT [{each}] FROM samples WHERE {where}") == [list(wanted.values())]


@pytest.mark.parametrize(
    ("source", "find", "within", "hits"),
    [
        ("web", "ME@example", "", 20),
        ("web", "me@example", "clean", 0),
        ("web", "it's", "", 67),
        ("web", "%", "", 0),
        ("talks", 'say "hi', "", 1),
        ("web", "à  me@", "", 20),
        ("web", "e.a", "text", 0),
        ("talks", "TROMSØ", "", 1),
        ("talks", '"city": "tromsø"', "", 1),
        ("talks", "it cold", "", 1),
        ("talks", "content", "", 0),
        ("*", "two.", "captions", 1),
    ],
)
def test_a_search_finds_the_rows_that_it_saves(served, built, web, source, find, within, hits):
    request = {"source": source, "find": find, "within": within}
    found = served.ok("search", **request)
    assert (len(found["hits"]), found["searched"]) == (hits, found["total"])
    saved = served.ask("save", name="found", replace=True, **request)
    if not hits:
        assert "no rows" in saved["error"]
        return
    ids = column(web, "SELECT sample_id FROM m", with_={"m": saved["path"]})
    assert ids == sorted(map(int, found["hits"]))
    assert 'class="hit"' in served.ok("rows", hits=found["hits"], **request)["cards"]["0"]


def test_a_card_decodes_only_its_row_group_and_a_search_names_a_damaged_shard(cat):
    texts = [f"row {n} " + "x" * 300 for n in range(30)]
    write_parquet(
        "d/s.parquet",
        {"text": texts},
        row_group_size=10,
        compression="none",
        use_dictionary=False,
        write_statistics=False,
    )
    cat.build("d")
    start = pq.read_metadata("d/s.parquet").row_group(1).column(0).data_page_offset
    page = Path("d/s.parquet").read_bytes()[start : start + 80]
    overwrite_keeping_time("d/s.parquet", page, b"\xff" * 80)
    with viewer() as running:
        cards = running.ok("rows")["cards"]
        assert "s.parquet" in running.ok("search", find="row")["skipped"][0]
    assert ["problem" in cards[str(n)] for n in range(30)] == [10 <= n < 20 for n in range(30)]
    assert "row 29 x" in cards["29"]


def test_masks_lie_on_their_objects(served, web):
    (first, *_) = column(web, "SELECT sample_id FROM by_dataset.coco ORDER BY 1")
    (overlay,) = re.findall(
        '<image href="data:image/png;base64,(.*?)"', served.ok("sample", id=str(first))["html"]
    )
    wanted = np.zeros((6, 8), bool)
    wanted[2:4, 1:4] = wanted[:, 0] = True
    assert np.array_equal(
        np.asarray(Image.open(io.BytesIO(base64.b64decode(overlay))))[..., 3] > 0, wanted
    )


def test_packed_steps_have_the_loaders_tokens(served, built):
    tokenizer = chats.byte_tokenizer()
    for number, batch in enumerate(built[1]):
        ranks = (served.ok("step", step=number, ranks=2, rank=rank) for rank in range(2))
        parts = [part for rank in ranks for each in rank["sequences"] for part in each["parts"]]
        sizes = batch["cu_seqlens"].diff().tolist()
        assert [part["tokens"] for part in parts] == sizes
        texts = map(tokenizer.decode, batch["input_ids"].flatten().split(sizes))
        for part, text, id in zip(parts, texts, batch["segment_sample_id"], strict=True):
            assert text_of(part["html"]).strip() == text.strip() if id >= 0 else "at" not in part
    assert "no rank 0 of 3" in served.ask("step", ranks=3)["error"]
    assert "later --state" in served.ask("step", step=10**6)["error"]


@pytest.mark.parametrize("packs", [False, True])
def test_stored_ids_are_read_by_a_given_tokenizer_with_their_labels(cat, packs):
    tokenizer = chats.save_model()
    rows = [tokenizer(f"a{n}<end>b{n}", add_special_tokens=False)["input_ids"] for n in range(8)]
    write_jsonl("ids/0.jsonl", [{"input_ids": ids, "labels": [*ids[:4], -100]} for ids in rows])
    cat.build("ids", tokens="input_ids")
    cat.manifest("SELECT sample_id, tokens FROM samples", "m")
    rule = loaders.Pack("input_ids", 7, whole=True) if packs else None
    loader = loaders.Loader(loaders.ManifestDataset("m"), 4, shuffle=True, batching=rule)
    order = [int(id) & 7 for id in np.ravel(list(loader)[1]["sample_id"])[2:]]
    Path("state.json").write_text(json.dumps(loader.state_dict()))
    with viewer("m", "--state", "state.json", "--tokenizer", "model") as running:
        step = running.ok("step", step=1, ranks=2, rank=1)
        held = running.ok("steps", id=str((1 << 32) + order[0]), ranks=2)["held"]
    assert (held[0]["step"], held[0]["rank"]) == (1, 1)
    if packs:
        parts = [
            (text_of(p["html"]).strip(), p["trained"]) if "html" in p else p["tokens"]
            for each in step["sequences"]
            for p in each["parts"]
        ]
        assert parts == [each for n in order for each in ((f"a{n}<end>b{n}", 3), 2)]
    else:
        assert [entry["at"] for entry in step["entries"]] == order
        assert (
            f'<mark class="trained">a{order[0]}&lt;end&gt;b</mark>{order[0]}' in step["cards"]["0"]
        )


def test_ids_are_not_read_by_a_tokenizer_that_did_not_make_them(cat):
    chats.save_model()
    write_jsonl("d/0.jsonl", [{"text": "abc"}])
    cat.build("d")
    cat.annotate("d", tokenize="text", tokenizer="model", no_eos=True)
    cat.manifest("SELECT sample_id FROM samples", "old")
    spelled = json.loads((file := Path("model/tokenizer.json")).read_text())
    vocabulary = spelled["model"]["vocab"]
    vocabulary["a"], vocabulary["z"] = vocabulary["z"], vocabulary["a"]
    file.write_text(json.dumps(spelled))
    with viewer("old") as running:
        (id,) = map(str, ids_of(running.ok("rows")))
        assert "--tokenizer" in running.ok("sample", id=id)["html"]
        cat.annotate("d")
        assert 'tokens" dir="auto">abc<' in running.ok("sample", id=id)["html"]
        assert "--tokenizer" in running.ok("sample", at=0)["html"]


def test_a_saved_selection_can_be_packed_and_may_name_tags_and_splits(cat):
    write_jsonl("d/0.jsonl", [{"tokens": [n] * 5, "n": n} for n in range(8)])
    cat.build("d")
    cat.annotate("d", split="test=0.5")
    with viewer() as running:
        for id in ids_of(running.ok("rows", size=2)):
            (tag,) = running.ok("tag", id=str(id), tag=" keep ", is_on=True)["tags"]
        assert "one line" in running.ask("tag", id=str(id), tag="a\nb", is_on=True)["error"]
        running.ok("save", name="m", where=f"{tag['only']} AND split IS NOT NULL")
    (batch,) = loaders.Loader(
        loaders.ManifestDataset("m.manifest"), 1, batching=loaders.Pack("tokens", 10)
    )
    assert batch["tokens"].tolist() == [[0] * 5 + [1] * 5]
    assert "Not recorded: how the catalog got sample_tags" in str(cat.show("m.manifest")["recipe"])


def test_rows_in_a_bucket_are_shown_and_searched(cat, monkeypatch):
    pytest.importorskip("obstore")
    tar = write_tar("s.tar", {f"{n}.txt": f"word{n} " * 100 for n in range(3)})
    with serving() as server:
        point_clients_at(server.endpoint, monkeypatch)
        server.files = {"d/s.tar": tar.read_bytes()}
        cat.build("s3://b/d")
        with viewer() as running:
            hits = running.ok("search", find="word1")["hits"]
            (card,) = running.ok("rows", hits=hits)["cards"].values()
    assert "word1 word1" in card


def test_a_manifest_that_a_build_has_outdated_leaves_the_catalog_to_be_seen(cat, numbers):
    cat.manifest("SELECT sample_id FROM samples", "m")
    with viewer("m") as running:
        write_numbers(numbers / "s0.arrow", 77)
        cat.build(name="data")
        assert "make the manifest again" in running.ask("rows")["error"]
        (id,) = ids_of(running.ok("rows", source="data", where="n = 77"))
        assert "<dd>77" in running.ok("sample", id=str(id))["html"]


@pytest.mark.parametrize("version", ["v1", "catalog-v2"])
def test_an_earlier_releases_catalog_is_shown_and_tagged(version):
    cat = Catalog(unpack(CHECKOUT / "tests" / "stored" / version, Path()) / "catalog.duckdb")
    with viewer("--db", cat.path) as running:
        page = running.ok("rows", source="*")
        assert not any("problem" in card for card in page["cards"].values())
        assert running.ok("charts", source="*")["rows"] == len(column(cat, "SELECT 1 FROM samples"))
        id = page["entries"][0]["id"]
        assert running.ok("sample", id=id)["tags"] == []
        running.ok("tag", id=id, tag="odd", is_on=True)
        assert running.ok("sample", id=id)["tags"] == ["odd"]
