"""Replace a batch's paths by the content of their files, for a column that `--files` named."""

import os
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from loaders.arrays.columns import Found, as_list
from loaders.errors import RowError, ShardcatError
from loaders.formats.loose.path_column import Finder, Named, each
from loaders.manifest.header import ColumnInfo
from loaders.read.shard_file import ShardFile
from loaders.storage import paths


def contents(
    column: ColumnInfo, values: Found | pa.Array, shards: Sequence[ShardFile]
) -> list[Any]:
    """`shards` has the shard of each value."""
    assert column.home is not None
    folder, encoding = column.home.among(shards[0].roots), shards[0].file.options.encoding
    wanted: dict[Named, int] = {}
    stored = values.to_pylist() if isinstance(values, pa.Array) else as_list(values)
    places = [
        Finder.of(shard.file, column.field, folder).replaced(
            value, lambda named: wanted.setdefault(named, len(wanted))
        )
        for value, shard in zip(stored, shards, strict=True)
    ]

    def read(named: Named) -> str | bytes:
        return named.text(encoding) if column.kind == "text" else named.read()

    try:
        found = each(folder, read, list(wanted))
    except RowError:
        if paths.is_url(folder) or os.path.isdir(folder):
            raise
        raise ShardcatError(
            f"{folder}, which has the files of {column.name!r}, is missing. If it has moved, pass "
            f"roots={{{column.home.root!r}: '/its/new/folder'}}; otherwise restore it."
        ) from None
    return [_filled(place, found) for place in places]


def _filled(place: Any, found: list[Any]) -> Any:
    if isinstance(place, list):
        return [_filled(item, found) for item in place]
    return None if place is None else found[place]
