"""`catalog.workloads.preference`, by index as a stock DataLoader reads it."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from catalog import ShardcatError
from catalog.workloads.preference import (
    MultiDataSourceDataset,
    RLAIFVDataset,
    SingleDataSourceDataset,
    register_data_processor,
    sources,
)
from examples import synthetic
from tests.support import image_bytes, pixels, write_bytes, write_parquet


@register_data_processor(["a", "b"])
def numbered(number, *rest, intent):
    return f"{intent}{int(number)}{''.join(rest)}"


def source(name, files, **options):
    for file, cells in files.items():
        write_bytes(f"{name}/{file}", "".join(f"{name}\t{cell}\n" for cell in cells).encode())
    return SingleDataSourceDataset(name, name, list(files), **options)


def test_files_come_in_the_order_given_and_sources_in_cycles():
    a = source("a", {"z-2.tsv": [0, 1], "y-3.tsv": [2, 3, 4]}, intent="a")
    b = source("b", {"x-2.tsv": ["0\t!", "1\t "]}, intent="b")
    assert list(a) == ["a0", "a1", "a2", "a3", "a4"]
    assert " ".join(MultiDataSourceDataset([a, b], [2, 3])) == "a0 a1 b0! b1 b0! a2 a3 b1 b0! b1"


def test_a_shuffle_is_seeded_and_goes_by_chunks_when_large(monkeypatch):
    def order(**options):
        shuffled = source("a", {"s-40.tsv": range(40)}, intent="", shuffle=True, **options)
        return list(map(int, shuffled))

    assert order() == order() != order(seed=1)
    assert sorted(order()) == list(range(40))
    monkeypatch.setattr(sources, "_CHUNKED_FROM", 40)
    monkeypatch.setattr(sources, "_CHUNK", 4)
    chunks = [{n // 4 for n in order()[at : at + 4]} for at in range(0, 40, 4)]
    assert set(map(len, chunks)) == {1}
    assert chunks != sorted(chunks, key=min)


def test_a_bad_row_gives_way_to_the_next_of_its_source_three_times_at_most(caplog):
    a = source("a", {"s-5.tsv": [0, "x", "broken\tline", 3, 4]}, intent="a")
    b = source("b", {"s-4.tsv": "xxxx"})
    assert a.__getitems__(range(len(a))) == ["a0", "a3", "a3", "a4"]
    assert "The processor of a raised ValueError" in caplog.text
    mixed = MultiDataSourceDataset([a, b], [2, 1])
    assert mixed[1] == "a3"
    with pytest.raises(ShardcatError, match="The processor of b"):
        mixed[2]


def test_mistakes():
    a = source("a", {"s-1.tsv": [0]})
    for make, problem in (
        (lambda: source("c", {"s-1.tsv": [0]}), "has no processor"),
        (lambda: SingleDataSourceDataset("a", "a", ["t-1.tsv"]), "does not exist"),
        (lambda: MultiDataSourceDataset([a], [0.5]), "a whole number"),
        (lambda: MultiDataSourceDataset([a], [1], shuffle=True), "each of them shuffle=True"),
        (lambda: RLAIFVDataset("a"), "no Parquet files"),
    ):
        with pytest.raises(ShardcatError, match=problem):
            make()


def test_missing_logps_are_scored_with_the_stored_pixels_once():
    synthetic.write_preference(Path("made"), 1, 3)
    kept, bare, _ = pq.read_table("made/logps").to_pylist()
    (turned := Image.Exif())[0x0112] = 6
    bare |= {"image": {"bytes": image_bytes(pixels(0, 6, 8), "JPEG", exif=turned), "path": None}}
    write_parquet("data/pairs.parquet", [kept, bare | {"logps": None}])

    def score(items, *, reference_model, is_llava15, **_):
        return [
            [i["image"].width, reference_model, torch.ones(2), 0, is_llava15, []] for i in items
        ]

    with pytest.raises(ShardcatError, match=r"1 pairs .* have no logps"):
        RLAIFVDataset("data", 7)
    for dataset in RLAIFVDataset("data", 7, is_llava15=True, score=score), RLAIFVDataset("data"):
        items = {item["idx"]: item for item in dataset}
        logps = {idx: [v for k, v in item.items() if "logp" in k] for idx, item in items.items()}
        assert logps == {"0": json.loads(kept["logps"]), "1": [8, 7, [1, 1], 0, True, []]}
        assert items["1"]["image"].size == (8, 6)
