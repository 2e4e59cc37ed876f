"""`catalog show`: what a catalog holds, as JSON values."""

from typing import Any

from catalog.db import records, views
from catalog.db.connection import open_catalog
from catalog.db.locks import CatalogFile
from catalog.db.sqltext import sql_type
from loaders.manifest.header import INFERRED


def describe_catalog(db: CatalogFile) -> dict[str, Any]:
    with open_catalog(db) as connection:
        datasets = records.load_datasets(connection, db)
        totals = connection.sql("SELECT * EXCLUDE (dataset) FROM datasets").to_arrow_table()
        formats = connection.sql("SELECT dataset, list(DISTINCT format) FROM shards GROUP BY 1")
        bad = connection.sql("SELECT dataset, count(*) FROM bad_shards GROUP BY 1")
        formats_of, bad_of = dict(formats.fetchall()), dict(bad.fetchall())
    described = []
    for row in totals.to_pylist():
        dataset = datasets[row["name"]]
        shown = views.visible(dataset)
        columns = [
            {
                "name": column.name,
                "sql_name": column.sql_name if column in shown else column.name,
                "type": column.kind or sql_type(column.type),
                "payload": bool(column.payload),
                "from": "path" if column.part == INFERRED else column.part or None,
            }
            for column in dataset.all_columns
        ]
        row["root"] = dataset.roots[dataset.name].path
        row["formats"] = sorted(formats_of.get(dataset.name, []))
        described.append(row | {"bad_shards": bad_of.get(dataset.name, 0), "columns": columns})
    rows = sum(dataset["rows"] for dataset in described)
    return {"catalog": str(db), "rows": rows, "datasets": described}
