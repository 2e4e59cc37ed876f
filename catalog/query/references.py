"""`--ref`: columns that point at other samples, such as positives and hard negatives."""

from collections.abc import Sequence
from dataclasses import dataclass

from catalog.db.connection import Connection
from catalog.db.records import Dataset
from catalog.db.sqltext import quoted, script
from loaders.errors import ShardcatError, UsageError, unknown
from loaders.manifest.header import LENGTH, OFFSET


@dataclass(frozen=True)
class Reference:
    column: str
    dataset: str | None = None
    key: str = "sample_id"
    """The dataset's column that the values are from."""


def parse_references(specs: Sequence[str], datasets: dict[str, Dataset]) -> list[Reference]:
    """From `COL` and `COL=DATASET.KEY`."""
    references: dict[str, Reference] = {}
    for spec in specs:
        column, keyed, target = spec.partition("=")
        if column in ("", "sample_id", *references) or (keyed and "." not in target):
            raise UsageError(f"--ref is {spec!r}. Give COL or COL=DATASET.KEY, once for a column.")
        name = max((n for n in datasets if target.startswith(f"{n}.")), key=len, default=None)
        if keyed and name is None:
            raise unknown("dataset", target.partition(".")[0], "For --ref, the catalog", datasets)
        references[column] = Reference(
            column, name, target[len(name) + 1 :] if name else "sample_id"
        )
    return list(references.values())


def resolve(
    connection: Connection,
    reference: Reference,
    number: int,
    chosen: str,
    kind: str,
    datasets: dict[str, Dataset],
) -> tuple[dict[str, str], str]:
    """The column as sample ids with its hidden locators, and the join that gives them to `c`.

    `kind` is the column's type in the table `chosen`.
    """
    name, many, items = reference.column, kind.endswith("]"), quoted(f"@items{number}")
    view = f"by_dataset.{quoted(reference.dataset)}" if reference.dataset else "samples"
    keys = {row[0]: row[1] for row in connection.sql(f"DESCRIBE {view}").fetchall()}
    if reference.key not in keys:
        raise unknown("indexed column", reference.key, f"For --ref, {view}", keys)
    if kind.count("[") > 1:
        raise ShardcatError(f"--ref {name} is a list of lists. Make it one list, with flatten().")
    if not reference.dataset and "INT" not in kind:
        raise ShardcatError(
            f"--ref {name} is {kind}, not sample ids. Name their key: --ref {name}=DATASET.KEY."
        )
    # Left to itself, DuckDB would take the text '007' for the number 7.
    cast = "::VARCHAR" if kind.startswith("VARCHAR") != (keys[reference.key] == "VARCHAR") else ""
    tables = (d.table for d in datasets.values() if reference.dataset in (None, d.name))
    column = quoted(name)
    connection.execute(
        script(
            "references",
            items=items,
            chosen=chosen,
            keys=column if many else f"CASE WHEN {column} IS NOT NULL THEN [{column}] END",
            targets=f"SELECT {quoted(reference.key)} AS key, sample_id FROM {view}",
            match=f"i.key{cast} = t.key{cast}",
            locators=" UNION ALL ".join(
                f"SELECT sample_id, byte_offset, byte_length FROM {t}" for t in tables
            ),
        )
    )
    _check(connection, reference, items)
    alias, fields = f"ref{number}", {name: "sample_id"}
    if connection.sql(f"FROM {items} WHERE byte_length > 0 LIMIT 1").fetchall():
        fields |= {f"{OFFSET}:{name}": "byte_offset", f"{LENGTH}:{name}": "byte_length"}
    if not many:
        values = {column: f"{alias}.{field}" for column, field in fields.items()}
        return values, f"LEFT JOIN {items} {alias} ON {alias}.owner = c.rowid"
    lists = ", ".join(f"list({field} ORDER BY place) AS {field}" for field in fields.values())
    grouped = f"SELECT owner, {lists} FROM {items} GROUP BY owner"
    values = {column: f"coalesce({alias}.{field}, [])" for column, field in fields.items()}
    return values, f"LEFT JOIN ({grouped}) {alias} ON {alias}.owner = c.rowid"


def _check(connection: Connection, reference: Reference, items: str) -> None:
    what = f"{reference.key} of {reference.dataset!r}" if reference.dataset else "sample_id"
    missing = f"SELECT count(*), min(key::VARCHAR) FROM {items} WHERE sample_id IS NULL"
    ((count, example),) = connection.sql(missing).fetchall()
    if count:
        raise ShardcatError(
            f"--ref {reference.column} holds {example or 'NULL'}, which is no {what} "
            f"({count:,} such references in all). Filter them out in the query."
        )
    if found := connection.sql(script("ambiguous_reference", items=items)).fetchall():
        example, count = found[0]
        raise ShardcatError(
            f"--ref {reference.column} holds {example}, and {count:,} rows have that {what}. "
            "Refer by a column whose values are unique."
        )
