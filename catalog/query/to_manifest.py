"""From a query to a manifest: order its rows, and add what is needed to reach them."""

import os
import shlex
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from catalog.db import records, views
from catalog.db.connection import Connection
from catalog.db.records import Dataset
from catalog.db.sqltext import literal, quoted, script
from catalog.jobs.progress import log
from catalog.query import references
from catalog.query.run import explained, last_statement, refuse_namesakes
from catalog.query.tie_break import identity_order, with_tie_break
from loaders import formats
from loaders.errors import ShardcatError, listed, unknown
from loaders.manifest.file import Manifest
from loaders.manifest.header import HIDDEN, LENGTH, OFFSET, PASS, ROUND, SOURCE, Origin
from loaders.manifest.writer import write_manifest
from loaders.storage import paths

_BATCH_ROWS = 1 << 19
CHOSEN = quoted("@chosen")
"""The temporary table that holds the query's rows."""


@dataclass(frozen=True)
class ManifestReport:
    """A manifest that has just been made. It can stand wherever a path does."""

    path: Path | str
    """Text if it is a URL."""
    rows: int
    fingerprint: str
    reused: bool = field(default=False, kw_only=True)
    """`reuse` found it there, and wrote nothing."""

    def __fspath__(self) -> str:
        return str(self.path)


def report_of(manifest: Manifest) -> ManifestReport:
    where = manifest.path if paths.is_url(manifest.path) else Path(manifest.path)
    return ManifestReport(where, len(manifest), manifest.fingerprint, reused=True)


def this_command() -> str:
    return (
        shlex.join([os.path.basename(sys.argv[0]), *sys.argv[1:]]).encode(errors="replace").decode()
    )


def query_to_manifest(
    connection: Connection,
    datasets: dict[str, Dataset],
    sql: str,
    path: str | os.PathLike[str],
    origin: Origin,
    refs: Sequence[str] = (),
    held_out: Collection[int] = (),
    total_order: bool = False,
    settled: bool = False,
) -> ManifestReport:
    """`refs` are as --ref spells them. `total_order` promises an ORDER BY without ties, and
    `settled` a query that is cheap to run twice and gives the same rows each time.
    """
    pointers = references.parse_references(refs, datasets)
    inventory = records.load_inventory(connection, datasets)
    order = identity_order(connection, inventory.shards)
    with explained(datasets):
        query = last_statement(connection, sql)
        refuse_namesakes(connection, query, datasets)
        columns = _columns(connection, query, datasets)
        query, ordered = (query, True) if total_order else with_tie_break(connection, query, order)
        # A temporary table spills to disk, keeps its order as `rowid`, and can be read twice.
        storage = "VIEW" if settled and not ordered and not refs else "TABLE"
        connection.execute(f"CREATE TEMP {storage} {CHOSEN} AS {query}")
    # Repeats of a sample are put in the order of the columns that they carry.
    terms = [order.format("c.sample_id"), *(f"c.{quoted(name)}" for name in list(columns)[1:])]
    order_by = "c.rowid" if ordered else ", ".join(terms)
    added, join = _locators(connection, datasets)
    chosen = connection.sql(f"FROM {CHOSEN}")
    kinds = dict(zip(chosen.columns, map(str, chosen.types), strict=True))
    for number, pointer in enumerate(pointers):
        if pointer.column not in kinds:
            raise unknown("column", pointer.column, "For --ref, the query", kinds)
        with explained(datasets):
            values, another = references.resolve(
                connection, pointer, number, CHOSEN, kinds[pointer.column], datasets
            )
        columns, join = columns | values, f"{join} {another}"
    selected = [f"{value} AS {quoted(name)}" for name, value in columns.items()]
    if "component" in columns and PASS not in columns:
        same = ", ".join(
            f"c.{name}" for name in ("stage", "component", "sample_id") if name in columns
        )
        added.append(
            f"row_number() OVER (PARTITION BY {same} ORDER BY {order_by}) - 1 AS {quoted(PASS)}"
        )
    rows = f"SELECT {', '.join(selected + added)} FROM {CHOSEN} c {join}"
    if join or added or not ordered:  # A plain scan keeps the table's order, and saves a sort.
        rows += f" ORDER BY {order_by}"
    with explained(datasets), connection.sql(rows).to_arrow_reader(_BATCH_ROWS) as batches:
        count, fingerprint = write_manifest(
            path, batches, inventory, origin, [p.column for p in pointers], held_out
        )
    where = paths.absolute(path)
    return ManifestReport(where if paths.is_url(where) else Path(where), count, fingerprint)


def _columns(connection: Connection, query: str, datasets: dict[str, Dataset]) -> dict[str, str]:
    """The manifest's columns, `sample_id` first, as expressions over the query's."""
    if "SELECT" not in str(connection.extract_statements(query)[0].type):
        raise ShardcatError("A manifest is made from a SELECT. End the SQL with one.")
    relation = connection.sql(query)
    names = [name if name.lower() != "sample_id" else "sample_id" for name in relation.columns]
    kinds = dict(zip(names, map(str, relation.types), strict=True))
    if "sample_id" not in kinds:
        raise ShardcatError(
            f"A manifest needs the column sample_id, but the query gives only {listed(names)}. "
            "Add sample_id to its SELECT list."
        )
    if "INT" not in kinds["sample_id"] or kinds["sample_id"].endswith("]"):
        raise ShardcatError(
            f"The query's sample_id is {kinds['sample_id']}. Take it from `samples`."
        )
    lowered = [name.lower() for name in names]
    for name in names:
        if lowered.count(name.lower()) > 1:
            raise ShardcatError(f"The query has two columns named {name!r}. Rename one with AS.")
        if name.lower() == "rowid" or (name.startswith(HIDDEN) and name not in (PASS, ROUND)):
            raise ShardcatError(
                f"A manifest keeps the name {name!r} for itself. Rename it with AS."
            )
    own = {column.sql_name for dataset in datasets.values() for column in dataset.all_columns}
    columns = {"sample_id": "c.sample_id::BIGINT"}
    for name, kind in kinds.items():
        # To SQL, `0.5` is a decimal and a sum has 128 bits. Neither would become a tensor.
        cast = {"HUGEINT": "::BIGINT", "DECIMAL": "::DOUBLE"}.get(kind.partition("(")[0], "")
        cast += "[]" * kind.count("[") if cast else ""
        columns.setdefault(name, f"c.{quoted(name)}{'' if name in own else cast}")
    return columns


def _locators(connection: Connection, datasets: dict[str, Dataset]) -> tuple[list[str], str]:
    """The hidden columns that the chosen rows need, and the join that gives them."""
    by_offset = ", ".join(map(literal, formats.BY_OFFSET))
    found = connection.sql(script("chosen_datasets", chosen=CHOSEN, formats=by_offset))
    in_place = dict(found.fetchall())
    used = [dataset for dataset in datasets.values() if dataset.id in in_place]
    ids = ", ".join(str(dataset.id) for dataset in used)
    if sum("input_ids" in dataset.annotations for dataset in used) > 1:
        names = [name for (name,) in connection.sql(script("tokenizers", ids=ids)).fetchall()]
        if len(names) > 1:
            log.warning("These rows' input_ids are from several tokenizers: %s.", listed(names))
    added = []
    if any(in_place.values()):
        added.append(f"coalesce(l.byte_offset, 0) AS {quoted(OFFSET)}")
        added.append(f"coalesce(l.byte_length, 0)::UINTEGER AS {quoted(LENGTH)}")
    if any(views.feeding(dataset, "source") for dataset in used):
        added.append(f"l.source AS {quoted(SOURCE)}")
    tables = (
        f"SELECT sample_id, byte_offset, byte_length, {views.expression(dataset, 'source')} "
        f"AS source FROM {views.rows_of(dataset)} r"
        for dataset in used
    )
    join = f"LEFT JOIN ({' UNION ALL '.join(tables)}) l ON l.sample_id = c.sample_id"
    return added, join if added else ""
