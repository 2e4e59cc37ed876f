"""`catalog cache`: fill, measure and empty this machine's cache."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from catalog.jobs.progress import progress_bar
from loaders.errors import ShardcatError, UsageError
from loaders.manifest.file import Manifest
from loaders.storage.cache import Cache
from loaders.units import show_size

_PIECES_AT_ONCE = 32


def cache_command(
    action: str, manifest: str | os.PathLike[str] | None, columns: Sequence[str] | None
) -> dict[str, Any]:
    if action not in ("warm", "status", "clear"):
        raise UsageError(f"The action is {action!r}. Choose warm, status or clear.")
    if (action == "warm") != (manifest is not None):
        raise UsageError("`catalog cache warm` takes a manifest, and the other actions take none.")
    cache = Cache()
    if manifest is not None:
        _warm(Manifest(manifest), columns, cache)
    elif action == "clear":
        cache.clear()
    entries, size = cache.usage()
    return {"folder": str(cache.folder), "entries": entries, "bytes": size, "limit": cache.limit}


def _warm(manifest: Manifest, columns: Sequence[str] | None, cache: Cache) -> None:
    """Read one of the manifest's rows from each cached piece, and fetch dense remote shards."""
    # Imported here, so that other commands do not pay for Pillow and the read path.
    from loaders.read.manifest_reader import ManifestReader
    from loaders.read.options import ReadOptions
    from loaders.read.remote import RemoteSpans

    rows = ManifestReader(manifest, ReadOptions(None if columns is None else tuple(columns)))
    spans = RemoteSpans(rows.context)
    if (needed := rows.cache_bytes() + spans.dense_bytes) > cache.limit:
        raise ShardcatError(
            f"{manifest.path} needs about {show_size(needed)} of cache, and the limit is "
            f"{show_size(cache.limit)}. Raise SHARDCAT_CACHE_LIMIT, or name fewer --columns."
        )
    positions = rows.one_position_per_piece()
    rounds = np.array_split(positions, -(-len(positions) // _PIECES_AT_ONCE) or 1)
    dense = np.flatnonzero(spans.dense).tolist()
    with progress_bar("Warming the cache", len(rounds) + len(dense)) as step:
        for index in dense:
            spans.warm(index)
            step()
        for some in rounds if len(positions) else ():
            rows.read(some)
            step()
