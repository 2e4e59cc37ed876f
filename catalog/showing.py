"""`catalog show`: what a catalog or a manifest holds, as JSON values."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from catalog import records, store, views
from catalog.sqltext import sql_type
from loaders.columns import is_number
from loaders.manifest.file import Manifest


def describe_catalog(db: Path) -> dict[str, Any]:
    with store.reading(db) as connection:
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
                "from": column.part or None,
            }
            for column in dataset.columns
        ]
        row["root"] = dataset.roots[dataset.name].path
        row["formats"] = sorted(formats_of.get(dataset.name, []))
        described.append(row | {"bad_shards": bad_of.get(dataset.name, 0), "columns": columns})
    rows = sum(dataset["rows"] for dataset in described)
    return {"catalog": str(db), "rows": rows, "datasets": described}


def describe_manifest(manifest: Manifest) -> dict[str, Any]:
    header, selected = manifest.header, manifest.shards["selected"].to_numpy()
    counted = "tokens" in manifest.carried and is_number(manifest.schema.field("tokens").type)
    rows = np.bincount(manifest.dataset_codes, selected)
    stored = (column.name for dataset in header.datasets for column in dataset.columns)
    return {
        "manifest": manifest.path,
        "rows": header.rows,
        "tokens": pc.sum(manifest.table()["tokens"]).as_py() if counted else None,
        "shards": int(np.count_nonzero(selected)),
        "datasets": {d.name: int(count) for d, count in zip(header.datasets, rows, strict=True)},
        "columns": list(dict.fromkeys(["sample_id", *stored, *manifest.carried])),
        "roots": manifest.roots,
        "fingerprint": header.fingerprint,
        "command": header.origin.command,
        "sql": header.origin.sql,
    }
