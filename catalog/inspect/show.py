"""`catalog show MANIFEST`: what a manifest holds, as JSON values."""

from typing import Any

import numpy as np

from catalog.db.connection import Connection
from catalog.inspect.breakdown import amounts, breakdown, mixture_of
from catalog.inspect.listing import Listing, Workspace, facets_of
from catalog.inspect.verify import manifest_tasks
from catalog.query.recipe import recipe_of
from loaders.errors import ShardcatError, raise_if_machine
from loaders.manifest.file import Manifest
from loaders.read.manifest_reader import ManifestReader
from loaders.read.options import ReadOptions
from loaders.read.scan import Shard
from loaders.threads import ordered_map

_CHECKS_AT_ONCE = 16  # On a network, each is a round trip.


def describe_manifest(space: Workspace, manifest: Manifest) -> dict[str, Any]:
    facets = facets_of(manifest)
    listing = space.listing("_chosen", manifest, facets)
    by = {
        column: [
            {"value": entry.value} | amounts(entry, listing)
            for entry in breakdown(space.connection, column, listing)
        ]
        for column in facets
        if column in listing.columns
    }
    return manifest_facts(space.connection, manifest, listing) | {"by": by}


def manifest_facts(connection: Connection, manifest: Manifest, listing: Listing) -> dict[str, Any]:
    """All that `show` says of a manifest, but for its breakdown by columns."""
    header, selected = manifest.header, manifest.shards["selected"].to_numpy()
    rows = np.bincount(manifest.dataset_codes, selected)
    stored = (column.name for dataset in header.datasets for column in dataset.columns)
    samples, copies = np.unique(manifest.table()["sample_id"].to_numpy(), return_counts=True)
    read = np.bincount(manifest.shards_of(samples), minlength=len(selected)).tolist()
    shards = manifest.shards.select(["dataset", "shard", "rows"]).to_pylist()
    reader = ManifestReader(manifest, ReadOptions(as_rows=lambda *_: []))
    return {
        "manifest": manifest.path,
        "rows": header.rows,
        "tokens": listing.tokens,
        "samples": len(samples),
        "repeats": [
            {"copies": times, "samples": count}
            for times, count in enumerate(np.bincount(copies).tolist())
            if count
        ],
        "shards": int(np.count_nonzero(selected)),
        "datasets": {d.name: int(count) for d, count in zip(header.datasets, rows, strict=True)},
        "mixture": mixture_of(connection, manifest, listing),
        "shard_use": [
            shard | {"read": count, "share": count / shard["rows"]}
            for shard, count in zip(shards, read, strict=True)
            if count
        ],
        "cache_bytes": reader.context.copies.most_bytes(),
        "cache_limit": reader.context.cache.limit,
        "stale": _stale(manifest),
        "columns": list(dict.fromkeys(["sample_id", *stored, *manifest.carried])),
        "roots": manifest.roots,
        # A version-1 manifest keeps the fingerprint that it was written with.
        "fingerprint": header.fingerprint if manifest.stored.version == 1 else manifest.fingerprint,
        "command": header.origin.command,
        "recipe": recipe_of(manifest) if header.origin.recipe else [],
        "sql": header.origin.sql,
        "generated_sql": bool(header.origin.report),
    }


def _stale(manifest: Manifest) -> list[dict[str, str]]:
    """The shards that a loader would refuse, each with the first reason."""

    def problem(shard: Shard) -> dict[str, str] | None:
        try:
            for entry in shard.entries.values():
                entry.check()
        except ShardcatError as error:
            raise_if_machine(error, shard.path)
            return {"path": shard.path, "problem": str(error)}
        return None

    shards = (shard for shard, _ in manifest_tasks(manifest, deep=False))
    return list(filter(None, ordered_map(problem, shards, _CHECKS_AT_ONCE)))
