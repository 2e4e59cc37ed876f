"""Train a query and page encoder with hard negatives, on batches that each hold one source."""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import loaders
from catalog import Catalog
from examples import scaffold, synthetic

PAIRS = "SELECT *, {key} AS positive, source AS task FROM by_dataset.pages"
# The join is outer so that a positive which is no page is refused, rather than dropped.
JUDGED = """
SELECT q.*, q.positive_doc_id AS positive, q.negative_doc_ids AS negatives, p.source AS task
FROM by_dataset.queries q LEFT JOIN by_dataset.pages p ON p.{key} = q.positive_doc_id
"""
CHOICE = """
WITH listed AS (FROM ({queries}) WHERE {listed}),
drawn AS (FROM listed ORDER BY uniform(draw_key, {seed}), dataset_row LIMIT {max_queries})
SELECT {columns} FROM drawn WHERE {enough}
QUALIFY row_number() OVER (PARTITION BY task ORDER BY dataset_row) <= {max_per_source}
"""


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    flags = scaffold.parser(__doc__, batch_size=16)
    flags.add_argument("--pairs", action="store_true", help="use the pages' own queries")
    flags.add_argument("--queries", default="judged", help="folder of queries under hardneg/")
    flags.add_argument("--sources", nargs="+", default=[], help="keep only these sources")
    flags.add_argument("--max-per-source", type=int, default=0, help="keep each one's first N")
    flags.add_argument("--max-queries", type=int, default=0, help="keep N, drawn by --seed")
    flags.add_argument("--negatives", type=int, default=2, help="0 for in-batch negatives only")
    flags.add_argument("--random-negatives", action="store_true", help="redraw them each epoch")
    return flags.parse_args(argv)


def choose(args: argparse.Namespace) -> Path:
    """Bring the catalog up to date, and write the manifest of the queries to train on."""
    work = scaffold.work_folder(args.work, "retrieval", args.corpus)
    corpus = Path(args.corpus or scaffold.made_up(work, synthetic.write_retrieval, 64))
    queries, pages = corpus / "hardneg" / args.queries, corpus / "hardneg" / "corpus"
    judged = not args.pairs and queries.parent.is_dir()
    if not (judged and pages.is_dir()):
        pages = corpus / "pairs" if (corpus / "pairs").is_dir() else corpus
        pages = pages if (pages / "state.json").exists() else pages / "part_*.parquet"
    cat = Catalog(work / "catalog.duckdb")
    cat.build(pages, name="pages", replace=True)
    if judged:
        cat.build(queries, name="queries", index="negative_doc_ids", replace=True)
    has_ids = "doc_id" in cat.query("FROM by_dataset.pages LIMIT 0").column_names
    key = "doc_id" if judged and has_ids else "dataset_row"
    refs = ["positive", "negatives"] if judged and args.negatives else ["positive"]
    sources = ", ".join("'" + name.replace("'", "''") + "'" for name in args.sources)
    sql = CHOICE.format(
        queries=(JUDGED if judged else PAIRS).format(key=key),
        listed=f"task IN ({sources})" if sources else "true",
        seed=args.seed,
        max_queries=args.max_queries or sys.maxsize // 2,
        columns=", ".join(["sample_id", "task", *refs]),
        enough=f"len(negatives) >= {max(args.negatives, 1)}" if judged else "true",
        max_per_source=args.max_per_source or sys.maxsize,
    )
    path = work / f"{scaffold.digest(sql)}.manifest"
    return Path(cat.manifest(sql, path, ref=[f"{name}=pages.{key}" for name in refs]))


def as_item(row: dict[str, Any]) -> dict[str, Any]:
    negatives = [page["image"] for page in row.get("negatives", ())] or None
    return {
        "query": row["query"],
        "pos_target": [row["positive"]["image"]],
        "neg_target": negatives,
    }


class Queries(loaders.ManifestDataset):
    """Items of `query`, `pos_target` and `neg_target`. Item i is of `task_names[task_ids[i]]`."""

    def __init__(self, manifest: Path, negatives: int = 0, random: bool = False) -> None:
        has_negatives = "negatives" in loaders.ManifestDataset(manifest, images="bytes")[0]
        picks = {"negatives": loaders.Pick(negatives, random)} if has_negatives else {}
        columns = ["query", "positive.image", *(f"{name}.image" for name in picks)]
        super().__init__(manifest, columns=columns, refs=picks, transform=as_item)
        # `task` is stored in the manifest, so this reads no shard and cannot go out of step.
        labels = loaders.ManifestDataset(manifest, columns=["task"])
        tasks = [row["task"] for row in labels.__getitems__(range(len(labels)))]
        self.task_names = list(dict.fromkeys(tasks))
        self.task_ids = np.array([self.task_names.index(task) for task in tasks])


def collate(items: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """The pages are each query's positive, in order, and then all the negatives."""
    pages = [item["pos_target"][0] for item in items]
    pages += [page for item in items for page in item["neg_target"] or ()]
    queries = scaffold.letters(item["query"] for item in items)
    return {"queries": queries, "pages": scaffold.pixels(pages)}


class Retriever(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.text = nn.Sequential(nn.EmbeddingBag(256, 64, padding_idx=0), nn.Linear(64, 64))
        self.page = scaffold.image_encoder(64)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """InfoNCE: each query must pick its own page out of all those in the batch."""
        queries = nn.functional.normalize(self.text(batch["queries"]))
        pages = nn.functional.normalize(self.page(batch["pages"]))
        own = torch.arange(len(queries), device=queries.device)
        return nn.functional.cross_entropy(queries @ pages.T / 0.1, own)


def make_loader(dataset: Queries, args: argparse.Namespace, **options: Any) -> loaders.Loader:
    return loaders.Loader(
        dataset,
        args.batch_size,
        shuffle=True,
        seed=args.seed,
        batching=loaders.GroupBy("task"),
        num_workers=args.workers,
        **options,
    )


def main(argv: Sequence[str] | None = None) -> list[float]:
    args = parse(argv)
    with scaffold.ranks(args) as device:
        manifest = scaffold.once(lambda: choose(args))
        dataset = Queries(manifest, args.negatives, args.random_negatives)
        sizes = Counter(dataset.task_names[task] for task in dataset.task_ids)
        scaffold.say(f"{len(dataset):,} queries in {manifest}: {dict(sizes)}")
        loader = make_loader(dataset, args, collate_fn=collate, device=device)
        steps = ([batch] for batch in loader.endless())
        return list(scaffold.train(Retriever().to(device), steps, args.steps))


if __name__ == "__main__":
    scaffold.run(main)
