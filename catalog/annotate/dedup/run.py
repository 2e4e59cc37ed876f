"""Group the rows of some datasets, store the groups as columns, and report on them."""

from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from catalog.annotate.annotators.base import STATE
from catalog.annotate.dedup.by_cosine import join_by_cosine
from catalog.annotate.dedup.by_minhash import (
    Signing,
    folder_of,
    has_unspaced,
    join_by_minhash,
    sign,
    signatures_in,
)
from catalog.annotate.dedup.groups import Groups, Nodes, Sets
from catalog.annotate.found import annotations_root
from catalog.annotate.inputs import state_of
from catalog.annotate.plan import REQUESTS_AT_ONCE
from catalog.annotate.run import annotate
from catalog.annotate.vectors import Vectors
from catalog.db import records
from catalog.db.connection import open_catalog, scalar
from catalog.db.locks import CatalogFile
from catalog.db.records import Call, Dataset, filled_shards
from catalog.db.sqltext import quoted, script
from catalog.jobs.cluster import Cluster
from catalog.jobs.pool import map_rows
from catalog.options import COLUMN, NUMBER, TEXT, Option, Parallel
from loaders.arrays.columns import Array, Ints, is_list
from loaders.errors import ShardcatError, UsageError, unknown
from loaders.manifest.header import ROW_MASK
from loaders.progress import log, progress_bar
from loaders.read.scan import Shard
from loaders.storage.paths import is_url
from loaders.threads import ordered_map
from loaders.units import plural

_TEXT_THRESHOLD, _LOWEST_FOR_TEXT = 0.8, 0.4
_EXAMPLES, _EXAMPLE_CHARS = 3, 100
_ROWS_AT_ONCE = 1 << 16


@dataclass(frozen=True, kw_only=True)
class DedupRequest(Parallel):
    """What `dedup` is asked for. Catalogs record the options in this order."""

    datasets: Collection[str]
    on: Annotated[
        str,
        Option(
            COLUMN,
            "The column to compare: text, by MinHash of its word 5-grams, or embeddings, by "
            "cosine.",
        ),
    ]
    threshold: Annotated[
        float | None,
        Option(
            NUMBER,
            "The least similarity that joins two rows: for text a Jaccard similarity from 0.4 to "
            "1, and for embeddings a cosine, which is required.  [default for text: 0.8]",
            "T",
        ),
    ] = None
    as_: Annotated[
        str | None, Option(TEXT, "Name the columns NAME_group and NAME_size.  [default: dup]")
    ] = None


@dataclass(frozen=True)
class DatasetDuplicates:
    """A duplicate is any row of a group but its first, by the names of dataset and shard."""

    name: str
    rows: int
    tokens: int | None
    duplicate_rows: int
    duplicate_tokens: int | None


@dataclass(frozen=True)
class ExampleRow:
    """One row of a group of duplicates."""

    sample_id: int
    dataset: str
    shard: str
    row: int
    text: str
    """Its start. Empty for embeddings."""


@dataclass(frozen=True)
class DedupReport:
    """What `dedup` found."""

    columns: list[str]
    """The names of the group's column and of its size's."""
    datasets: list[DatasetDuplicates]
    examples: list[tuple[ExampleRow, ExampleRow]]
    """Each is a group's first row, and another."""
    signed: int
    """Shards whose signatures this run computed."""
    annotated: int
    """Shards whose columns it wrote."""


def dedup(
    db: CatalogFile,
    request: DedupRequest,
    workers: Cluster | int | None,
    leave: Collection[str] = (),
) -> DedupReport:
    """The rows of the datasets in `leave` take part, but their columns stay as they are."""
    names, on = sorted(set(request.datasets)), request.on
    if not names:
        raise UsageError("Name at least one dataset to deduplicate.")
    with open_catalog(db) as connection:
        known = records.load_datasets(connection, db)
        datasets = {name: records.dataset_named(known, db, name) for name in names}
        shards = filled_shards(connection, *datasets.values())
        catalog_id = scalar(connection, "SELECT catalog_id FROM _index.meta")
    is_text, part = _is_text(datasets, shards, on), request.as_ or "dup"
    threshold = _checked(request.threshold, is_text, on)
    sets, signed = Sets(int((nodes := Nodes(shards)).starts[-1])), 0
    unspaced: set[bool] = set()
    if is_text:
        folders = {
            name: f"{annotations_root(db, dataset).path}/{folder_of(dataset, catalog_id, on)}"
            for name, dataset in datasets.items()
        }
        tasks = [Signing(shard, on, folders[shard.dataset.name]) for shard in shards]
        signed = _sign_all(tasks, workers)
        signatures = _signed(tasks, nodes, unspaced)
        compared = join_by_minhash(sets, int(nodes.starts[-1]), signatures, threshold)
    else:
        vectors = Vectors.of(shards, on)
        join_by_cosine(sets, nodes.of(vectors.ids), vectors, threshold)
        compared = len(vectors.ids)
    if alone := sum(shard.good_rows for shard in shards) - compared:
        lacking = "words" if is_text else "usable embedding"
        log.warning(
            "%r has no %s in %s. Each is a group of its own.", on, lacking, plural(alone, "row")
        )
    firsts, sizes = sets.settled()
    # Stored groups that were found by spaces alone stay current only where all text has spaces.
    state = f"{STATE}dictionary words" * any(unspaced) + STATE + state_of(shards, on)
    identity = f"groups of {on} in {', '.join(names)} at {threshold:g}{state}"
    call: Call = {"dedup": names} | replace(
        request, threshold=threshold, as_=request.as_ or None
    ).given()
    names = [name for name in names if name not in leave]
    groups = Groups(part, identity, nodes, firsts, sizes)
    written = sum(
        annotate(db, name, groups, _ROWS_AT_ONCE, False, 1, call).annotated for name in names
    )
    with open_catalog(db) as connection:
        sql = (script("dedup_totals", view=quoted(n), group=quoted(f"{part}_group")) for n in names)
        totals = [connection.sql(query).fetchall()[0] for query in sql]
    return DedupReport(
        [f"{part}_group", f"{part}_size"],
        [DatasetDuplicates(name, *counts) for name, counts in zip(names, totals, strict=True)],
        _examples(nodes, firsts, on if is_text else None),
        signed,
        written,
    )


def _is_text(datasets: dict[str, Dataset], shards: list[Shard], on: str) -> bool:
    kinds = set()
    for name, dataset in datasets.items():
        own = [shard for shard in shards if shard.dataset.name == name]
        if not own:
            raise ShardcatError(f"The dataset {name!r} has no rows. Leave it out.")
        if dataset.column(on) is None and not own[0].dataset.unscanned:
            raise unknown("column", on, f"The dataset {name!r}", [c.name for c in dataset.columns])
        column = next((column for column in own[0].dataset.columns if column.name == on), None)
        if (
            column
            and column.part in dataset.annotations
            and (lacking := sum(column.part not in shard.entries for shard in own))
        ):
            raise ShardcatError(
                f"{on!r} is missing from {plural(lacking, 'shard')} of {name!r}. "
                "Run `catalog annotate` on it first."
            )
        kinds.add(not (column and is_list(column.arrow_type)))
    if len(kinds) > 1:
        raise UsageError(
            f"{on!r} is text in some of these datasets, and lists in others. Choose one."
        )
    return kinds.pop()


def _checked(threshold: float | None, is_text: bool, on: str) -> float:
    if threshold is None and not is_text:
        raise UsageError(f"{on!r} holds embeddings. Give --threshold, a cosine such as 0.95.")
    threshold, low = _TEXT_THRESHOLD if threshold is None else threshold, _LOWEST_FOR_TEXT * is_text
    if not (threshold > 0 and low <= threshold <= 1):
        raise UsageError(f"--threshold is {threshold}. Give a number from {low:g} to 1.")
    return float(threshold)


def _sign_all(tasks: list[Signing], workers: Cluster | int | None) -> int:
    threads = REQUESTS_AT_ONCE if any(is_url(task.folder) for task in tasks) else 0
    are_done = ordered_map(Signing.is_done, tasks, threads)
    todo = [task for task, is_done in zip(tasks, are_done, strict=True) if not is_done]
    done = map_rows(sign, todo, [task.shard for task in todo], workers)
    with closing(done), progress_bar("Signing", len(todo)) as step:
        for _ in done:
            step()
    return len(todo)


def _signed(
    tasks: list[Signing], nodes: Nodes, unspaced: set[bool]
) -> Iterator[tuple[Ints, Array]]:
    """It adds to `unspaced` whether each batch has such text."""
    for task, start in zip(tasks, nodes.starts.tolist(), strict=False):
        for batch in task.read():
            unspaced.add(has_unspaced(batch))
            rows, hashes = signatures_in(batch)
            yield start + rows.astype(np.int64), hashes


def _examples(
    nodes: Nodes, firsts: Array, column: str | None
) -> list[tuple[ExampleRow, ExampleRow]]:
    """From the first groups that have a second row, so that little needs reading."""
    pairs: dict[int, int] = {}
    for start in range(0, len(firsts), _ROWS_AT_ONCE):
        some = firsts[start : start + _ROWS_AT_ONCE]
        later = np.flatnonzero(some != np.arange(start, start + len(some)))
        for at in np.sort(later[np.unique(some[later], return_index=True)[1]])[:_EXAMPLES].tolist():
            pairs.setdefault(int(some[at]), start + at)
        if len(pairs) >= _EXAMPLES:
            break
    shown = list(pairs.items())[:_EXAMPLES]
    return [(_row(nodes, a, column), _row(nodes, b, column)) for a, b in shown]


def _row(nodes: Nodes, node: int, column: str | None) -> ExampleRow:
    at, row = (int(found[0]) for found in nodes.locate(np.array([node])))
    shard, text = nodes.shards[at], ""
    for batch in shard.batches([column], 1024) if column else ():
        if len(places := np.flatnonzero(batch["sample_id"].to_numpy() & ROW_MASK == row)):
            text = " ".join(batch[column].to_pylist()[places[0]][: 9 * _EXAMPLE_CHARS].split())
            break
    return ExampleRow(
        shard.id << 32 | row, shard.dataset.name, shard.name, row, text[:_EXAMPLE_CHARS]
    )
