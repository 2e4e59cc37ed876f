"""40,000 page images in 20 Parquet files, and queries with two random negatives each.

Shardcat's cache may hold half of the corpus. The script makes a whole copy, and ColPali's two small
classes are stood in for. Both give batches of 32 queries, in two workers.
"""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.workloads.common import HOME, forever, script

SCRIPT, TARGET = "SHARDCAT_BENCH_RETRIEVAL", 1
CORPUS, PAGES, FILES = HOME / "workload-retrieval", 40_000, 20


def _write(folder: Path) -> None:
    import datasets
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    from examples.synthetic import picture

    rng = np.random.default_rng(0)
    pictures = [picture(rng, 224) for _ in range(200)]
    folder.mkdir()
    for number, ids in enumerate(np.split(rng.permutation(PAGES), FILES)):
        # The comment after each JPEG's end keeps Parquet from storing repeats once.
        images = [{"bytes": pictures[n % 200] + b"%d" % n, "path": None} for n in ids.tolist()]
        pages = {"doc_id": ids, "query": [f"q{n}" for n in ids], "image": images}
        table = pa.table(pages | {"source": [f"s{n % 6}" for n in ids]})
        pq.write_table(table, folder / f"part_{number:05}.parquet", row_group_size=256)
    queries = {"query": [f"query {n}" for n in range(PAGES)], "positive_doc_id": range(PAGES)}
    negatives = {"negative_doc_ids": rng.integers(PAGES, size=(PAGES, 8)).tolist()}
    datasets.Dataset(pa.table(queries | negatives)).save_to_disk(folder / "hardneg/judged")


def prepare() -> dict[str, str]:
    from benchmarks.harness import prepared

    size = sum(path.stat().st_size for path in prepared(CORPUS.name, _write).glob("*.parquet"))
    return {"SHARDCAT_CACHE_LIMIT": str(size // 2)}


def ours(number: int, work: Path) -> Iterator[int]:
    from catalog.workloads.retrieval import build_hardneg_dataset
    from loaders import GroupBy, Loader

    dataset = build_hardneg_dataset(CORPUS / "hardneg", CORPUS, random_negatives=True)
    options: dict[str, Any] = {"batching": GroupBy("task"), "num_workers": 2, "collate_fn": len}
    return Loader(dataset, 32, shuffle=True, seed=number, **options).endless()


class _Corpus:
    def __init__(self, corpus_data: Any, docid_to_idx_mapping: dict[int, int], **_: Any) -> None:
        self.pages, self.places = corpus_data, docid_to_idx_mapping


class _Queries:
    def __init__(self, queries: Any, corpus: _Corpus, **_: Any) -> None:
        self.queries, self.corpus = queries, corpus

    def __len__(self) -> int:
        return len(self.queries)

    def __getitem__(self, index: int) -> list[Any]:
        row = self.queries[index]
        ids = row["pos_target"], *random.sample(row["neg_target"], 2)
        return [self.corpus.pages[self.corpus.places[each]]["image"] for each in ids]


def theirs(number: int, work: Path) -> Iterator[int]:
    from torch.utils.data import DataLoader

    classes = {"ColPaliEngineDataset": _Queries, "Corpus": _Corpus}
    others = {"paths": {"forbid_venv_path": lambda *_: None}}
    module = script(SCRIPT, {"colpali_engine.data.dataset": classes, **others})
    dataset = module.build_hardneg_dataset(CORPUS / "hardneg", CORPUS)
    return forever(DataLoader(dataset, 32, shuffle=True, num_workers=2, collate_fn=len))
