"""Say so when SQL reads an annotation that some rows lack. A filter would drop them in silence."""

import shlex

from catalog.db import views
from catalog.db.connection import Connection
from catalog.db.records import Dataset
from catalog.db.sqltext import names_in, script
from catalog.jobs.progress import log
from loaders.errors import listed
from loaders.units import plural


def annotations_in(datasets: dict[str, Dataset], sql: str) -> dict[str, dict[str, str]]:
    """For each dataset that the SQL may read: its annotations that it names, and by what name."""
    names = names_in(sql)
    return {
        dataset.name: {part: name for name, part in _annotated(dataset).items() if name in names}
        for dataset in datasets.values()
        if "samples" in names or dataset.name.lower() in names
    }


def warn_of_gaps(connection: Connection, datasets: dict[str, Dataset], sql: str) -> None:
    names, found = names_in(sql), annotations_in(datasets, sql)
    read = [datasets[name] for name in found]
    if not (used := {(d.id, part): name for d in read for part, name in found[d.name].items()}):
        return
    by_id = {dataset.id: dataset for dataset in read}
    for dataset_id, part, shards, rows in connection.sql(script("annotation_gaps")).fetchall():
        if name := used.get((dataset_id, part)):
            dataset = by_id[dataset_id].name
            log.warning(
                "%s is NULL in %s (%s) of %r that %s not annotated yet, so a filter on it drops "
                "them. Run `catalog annotate %s`.",
                *(name, plural(shards, "shard"), plural(rows, "row"), dataset),
                *("is" if shards == 1 else "are", shlex.quote(dataset)),
            )
    if "samples" in names and names.isdisjoint({"dataset", "source"}):
        for name in sorted(set(used.values()) - {"tokens"}):
            if lacking := [d.name for d in read if name not in _all_names(d)]:
                log.warning(
                    "%s is NULL in all of %s, so a filter on it drops them. Annotate them too, or "
                    "name the datasets that you mean.",
                    *(name, listed(map(repr, lacking))),
                )


def _annotated(dataset: Dataset) -> dict[str, str]:
    """The annotation behind each name in SQL that comes from one."""
    parts = dataset.annotations
    found = {c.sql_name.lower(): c.part for c in dataset.columns if c.part in parts}
    roles = ((role, views.feeding(dataset, role)) for role in views.ROLES) if parts else ()
    return found | {role: column.part for role, column in roles if column and column.part in parts}


def _all_names(dataset: Dataset) -> set[str]:
    return {column.sql_name.lower() for column in dataset.all_columns}
