"""EVIE's datasets of queries and page images, with items as ColPali's collator takes them."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa

import loaders
from catalog.workloads._work import PathLike, Work, absolute, digest, literal

__all__ = ["ALLOWED_SOURCES", "build_hardneg_dataset", "build_train_dataset"]

ALLOWED_SOURCES = (
    "colpali_train_set",
    "VisRAG-Ret-Train-Synthetic-data",
    "VisRAG-Ret-Train-In-domain-data",
    "vdr-multilingual-train",
    "tatdqa_train",
    "tabfquad_train_set",
)

# The pages' dataset is named `all`, which is then the `source` of a page that has none.
_PAGES = (
    'SELECT *, row_number() OVER (ORDER BY {order}, row_idx) - 1 AS place FROM by_dataset."all"'
)
_PAIRS = "SELECT sample_id, draw_key, place, source AS task, sample_id AS positive FROM pages"
_JUDGED = """
WITH ids AS (
    SELECT {page_id} AS id, arg_max(sample_id, place) AS page, arg_max(source, place) AS task
    FROM pages GROUP BY 1
), negatives AS (
    SELECT q.sample_id, list(coalesce(page, error({no_page} || q.id)) ORDER BY rank) AS negatives
    FROM (
        SELECT sample_id, {negative_id} AS id, rank
        FROM (
            SELECT sample_id, unnest({negatives}) AS each, generate_subscripts({negatives}, 1) rank
            FROM by_dataset.{queries}
        )
    ) q LEFT JOIN ids USING (id) GROUP BY 1
)
SELECT q.sample_id, draw_key, dataset_row AS place, ids.task, {count} AS count,
       coalesce(page, error({no_page} || coalesce({positive_id}, 'NULL'))) AS positive, n.negatives
FROM by_dataset.{queries} q
LEFT JOIN ids ON ids.id = {positive_id}
LEFT JOIN negatives n ON n.sample_id = q.sample_id
"""
_CHOICE = """
WITH pages AS ({pages}),
listed AS (FROM ({queries}) WHERE {listed}),
drawn AS (FROM listed ORDER BY uniform(draw_key, {seed}), place LIMIT {most})
SELECT {columns} FROM drawn WHERE {enough}
QUALIFY row_number() OVER (PARTITION BY task ORDER BY place) <= {most_each}
ORDER BY place
"""


class _Queries(loaders.ManifestDataset):
    """Item i is from the source `task_names[task_ids[i]]`. A Loader can `GroupBy("task")`."""

    QUERY_KEY, POS_TARGET_KEY, NEG_TARGET_KEY = "query", "pos_target", "neg_target"

    def __init__(self, manifest: Path, negatives: loaders.Pick | None = None) -> None:
        picks = {} if negatives is None else {"negatives": negatives}
        columns = ["query", "positive.image", *(f"{name}.image" for name in picks)]
        super().__init__(manifest, columns=columns, refs=picks, transform=_as_item)
        with pa.memory_map(str(manifest)) as file:
            tasks = pa.ipc.open_file(file).read_all()["task"].cast(pa.string()).combine_chunks()
        tasks = tasks.dictionary_encode()
        self.task_ids, self.task_names = tasks.indices.to_numpy(), tasks.dictionary.to_pylist()


def _as_item(row: dict[str, Any]) -> dict[str, Any]:
    negatives = [page["image"] for page in row["negatives"]] if "negatives" in row else None
    return {
        "query": row["query"],
        "pos_target": [row["positive"]["image"]],
        "neg_target": negatives,
    }


def build_train_dataset(
    data_root: PathLike,
    sources: Iterable[str] = (),
    max_samples_per_source: int = 0,
    *,
    max_samples: int = 0,
    seed: int = 42,
    work: PathLike | None = None,
) -> _Queries:
    """Each page with its own query. The first `max_samples_per_source` of a source are kept."""
    home, pages = _pages(absolute(data_root), work)
    parts = {"queries": _PAIRS, "columns": "sample_id, task, positive", "enough": "true"}
    sql = _choice(pages, sources, max_samples, max_samples_per_source, seed, parts)
    return _Queries(home.manifest(sql, ref=["positive"]))


def build_hardneg_dataset(
    hardneg_root: PathLike,
    data_root: PathLike,
    num_negatives: int = 2,
    max_samples: int = 0,
    use_negatives: bool = True,
    queries_subdir: str = "",
    *,
    random_negatives: bool = False,
    sources: Iterable[str] = (),
    max_samples_per_source: int = 0,
    seed: int = 42,
    work: PathLike | None = None,
) -> _Queries:
    """Queries that name their pages by `doc_id`, or by row number if the pages have none."""
    root = absolute(hardneg_root)
    corpus = f"{root}/corpus" if os.path.isdir(f"{root}/corpus") else absolute(data_root)
    folder = os.path.join(root, queries_subdir or os.environ.get("HARDNEG_SUBDIR", "judged"))
    (home, pages), name = _pages(corpus, work), f"queries_{digest(folder)}"
    home.catalog.build(folder, name=name, prune=True)
    columns = home.columns(name)
    positive = _first_of(columns, "pos_target", "positive_doc_id")
    negatives = _first_of(columns, "neg_target", "negative_doc_ids")
    if not positive or (use_negatives and not negatives):
        wanted = "negative_doc_ids or neg_target" if positive else "positive_doc_id or pos_target"
        raise loaders.ShardcatError(f"The queries in {folder} need a column {wanted}.")
    if negatives and negatives not in columns:  # Long lists are payload, unless asked for.
        home.catalog.build(name=name, index=negatives)
    queries = _JUDGED.format(
        queries=name,
        page_id=_as_id("doc_id" if "doc_id" in home.columns("all") else "place"),
        positive_id=_as_id(f"q.{positive}"),
        negatives=negatives if use_negatives else "[]::BIGINT[]",
        negative_id=_as_id("each"),
        count=f"len(q.{negatives})" if negatives else 1,
        no_page=literal(f"A query in {folder} names a page that {corpus} lacks: "),
    )
    refs = ["positive", "negatives"] if use_negatives else ["positive"]
    parts = {"queries": queries, "columns": ", ".join(["sample_id", "task", *refs])}
    parts["enough"] = f"count >= {max(int(num_negatives), 1) if use_negatives else 1}"
    sql = _choice(pages, sources, max_samples, max_samples_per_source, seed, parts)
    pick = loaders.Pick(int(num_negatives), random_negatives) if use_negatives else None
    return _Queries(home.manifest(sql, ref=refs), pick)


def _pages(folder: str, work: PathLike | None) -> tuple[Work, str]:
    """A `save_to_disk` folder, or Parquet parts, which are numbered in the order of their names."""
    home, is_saved = Work(work, "retrieval", folder), os.path.exists(f"{folder}/state.json")
    home.catalog.build(folder if is_saved else f"{folder}/part_*.parquet", name="all", prune=True)
    return home, _PAGES.format(order="shard_index" if is_saved else "shard")


def _first_of(columns: list[str], *names: str) -> str | None:
    return next((name for name in names if {name, f"{name}_length"} & set(columns)), None)


def _as_id(column: str) -> str:
    """So that 7 and "007" are one id."""
    return f"coalesce(try_cast({column} AS BIGINT)::VARCHAR, {column}::VARCHAR)"


def _choice(
    pages: str, sources: Iterable[str], most: int, most_each: int, seed: int, parts: dict[str, str]
) -> str:
    names = sorted({sources} if isinstance(sources, str) else set(sources))
    is_all = names in ([], sorted(ALLOWED_SOURCES))
    return _CHOICE.format(
        pages=pages,
        listed="true" if is_all else f"task IN ({', '.join(map(literal, names))})",
        seed=int(seed),
        most=int(most or 0) or sys.maxsize // 2,
        most_each=int(most_each or 0) or sys.maxsize,
        **parts,
    )
