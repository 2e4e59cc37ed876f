"""Spans in new shards. Each is a file of its own there, so it starts at 0."""

from typing import Any

import numpy as np

from loaders.arrays.columns import Columns, as_list
from loaders.formats.spans import spans_in
from loaders.manifest.file import Manifest
from loaders.manifest.header import shard_positions


class CutSpans:
    def __init__(self, manifest: Manifest) -> None:
        self._by_shard: dict[int, tuple[set[str], str | None, str | None]] = {}
        """By id: the columns that are cut, that of their start, and any that has their end."""
        positions = shard_positions(manifest.shards)
        for at, spans in spans_in(manifest.files):
            shard = manifest.files["shard_id"][at].as_py()
            dataset = manifest.header.datasets[manifest.dataset_codes[positions[shard]]]
            names = {column.field: column.name for column in dataset.columns if not column.part}
            media = {name for field, name in names.items() if spans.cuts(field)}
            end = names.get(spans.length) if spans.is_end else None
            self._by_shard[shard] = media, names.get(spans.start), end

    def __bool__(self) -> bool:
        return bool(self._by_shard)

    def restart(self, row: dict[str, Any]) -> None:
        """Make a row's seconds true of its cut file, if that is exported with them."""
        media, start, end = self._by_shard.get(row["sample_id"] >> 32, (set(), None, None))
        if start is None or not (first := row.get(start)) or media.isdisjoint(row):
            return
        if first == first and not isinstance(first, str):
            row[start] = first - first
            if end and row.get(end) is not None:
                row[end] -= first

    def restarted(self, columns: Columns) -> Columns:
        """The columns that `restart` changes."""
        times = {name for _, *some in self._by_shard.values() for name in some} & columns.keys()
        own = {name: as_list(columns[name]) for name in ("sample_id", *filter(None, times))}
        rows = [
            dict.fromkeys(columns) | dict(zip(own, values, strict=True))
            for values in zip(*own.values(), strict=True)
        ]
        for row in rows:
            self.restart(row)
        changed: Columns = {}
        for name in filter(None, times):
            values, old = [row[name] for row in rows], columns[name]
            changed[name] = np.array(values, old.dtype) if isinstance(old, np.ndarray) else values
        return changed
