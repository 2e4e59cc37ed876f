"""`catalog.workloads.retrieval`: its columns and ids. tests/examples has its filters."""

from pathlib import Path

import pyarrow as pa
import pytest

from catalog import ShardcatError
from catalog.workloads.retrieval import ALLOWED_SOURCES, build_hardneg_dataset, build_train_dataset
from examples.synthetic import write_saved
from tests.support import image_bytes, pixels, write_parquet


def page(width, **columns):
    return {
        "query": f"q{width}",
        "image": {"bytes": image_bytes(pixels(0, 2, width)), "path": None},
    } | columns


def queries(*rows, name="judged"):
    write_saved(Path("elsewhere", name), pa.Table.from_pylist([{"query": "q"} | r for r in rows]))


def widths(dataset):
    return [
        [
            images and [image.width for image in images]
            for images in (i["pos_target"], i["neg_target"])
        ]
        for i in dataset
    ]


def test_row_numbers_follow_the_parts_as_text_and_names_may_be_the_items_own():
    for number in 1, 2, 10:
        write_parquet(f"pages/part_{number}.parquet", [page(number)])
    queries({"pos_target": 1, "neg_target": [2, 0] * 20}, {"pos_target": 0, "neg_target": [1]})
    dataset = build_hardneg_dataset("elsewhere", "pages")
    assert widths(dataset) == [[[10], [2, 1]]]
    assert (dataset.task_ids.tolist(), dataset.task_names) == ([0], ["all"])


def test_in_batch_training_needs_no_negatives_and_the_last_of_an_id_counts(monkeypatch):
    ids = {1: "007", 2: "8", 3: "8"}
    write_parquet("pages/part_0.parquet", [page(n, doc_id=i, source=i) for n, i in ids.items()])
    queries({"positive_doc_id": 8}, {"positive_doc_id": 7}, name="mined")
    monkeypatch.setenv("HARDNEG_SUBDIR", "mined")
    dataset = build_hardneg_dataset("elsewhere", "pages", use_negatives=False)
    assert widths(dataset) == [[[3], None], [[1], None]]
    assert dataset.task_names == ["8", "007"]
    with pytest.raises(ShardcatError, match="need a column negative_doc_ids"):
        build_hardneg_dataset("elsewhere", "pages")


@pytest.mark.parametrize("ids", [(9, [0]), (0, [9])])
def test_an_id_that_names_no_page_is_refused(ids):
    write_parquet("pages/part_0.parquet", [page(1)])
    queries({"positive_doc_id": ids[0], "negative_doc_ids": ids[1]})
    with pytest.raises(ShardcatError, match=r"names a page that .*pages lacks: 9"):
        build_hardneg_dataset("elsewhere", "pages", 1)


def test_sources_and_a_change_of_the_data():
    write_parquet("pages/part_0.parquet", [page(1, source="it's"), page(2, source="b")])
    assert widths(build_train_dataset("pages", ["it's"])) == [[[1], None]]
    assert len(build_train_dataset("pages", ALLOWED_SOURCES)) == 2
    write_parquet("pages/part_1.parquet", [page(3, source="it's")])
    Path("pages/part_0.parquet").unlink()
    assert widths(build_train_dataset("pages", ["it's"])) == [[[3], None]]
