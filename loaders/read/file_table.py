"""The files behind a list of shards: where each is, and how it is read."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from loaders import formats
from loaders.arrays.columns import Array, Ints
from loaders.arrays.plain import among, numbers_in, texts_in
from loaders.arrays.row_set import WORD
from loaders.errors import RowError
from loaders.formats.base import File, Layout, Options
from loaders.manifest.file import Locations, Manifest
from loaders.manifest.header import DatasetInfo, shard_positions
from loaders.read.shard_file import ShardFile
from loaders.storage import Stamp, paths
from loaders.storage.cache import Cache


class FileTable:
    """The `files` of an inventory by index. Their pieces are numbered across all of them."""

    def __init__(
        self,
        shards: pa.Table,
        files: pa.Table,
        datasets: Sequence[DatasetInfo],
        roots: Mapping[str, str],
    ) -> None:
        self.table = files.combine_chunks()
        self._roots = roots
        self._options = {dataset.name: dataset.options for dataset in datasets}
        self.shard_of: Ints = shard_positions(shards)[numbers_in(files["shard_id"])]
        self._datasets = shards["dataset"].combine_chunks()
        self.shard_count = shards.num_rows
        self.rows: Ints = numbers_in(shards["rows"])[self.shard_of].astype(np.int64)
        self.sizes: Ints = numbers_in(files["size"])
        self._entries: dict[int, ShardFile] = {}
        uses = (
            numbers_in(shards[name])
            for name in ("selected", "referenced")
            if name in shards.schema.names
        )
        self.uses: Ints = sum(uses, np.zeros(shards.num_rows, np.int64))[self.shard_of]
        """How many rows a manifest takes from each file."""
        self.remote = among(files["root"], [n for n, path in roots.items() if paths.is_url(path)])
        # Of a remote file, only records can be fetched on their own. All else is copied.
        copied = self.remote & ~among(files["format"], formats.BY_OFFSET)
        self.has_companions = among(files["format"], formats.WITH_COMPANIONS)
        self.cached: Array = numbers_in(files["cached"]) | copied
        self.cache_bytes: Ints = np.maximum(numbers_in(files["cache_bytes"]), copied * self.sizes)
        pieces = self.table["pieces"].combine_chunks()
        self.piece_counts: Ints = np.diff(numbers_in(pieces.offsets)).astype(np.int64)
        self.first_piece: Ints = np.cumsum(self.piece_counts) - self.piece_counts
        self.piece_file: Ints = np.repeat(np.arange(files.num_rows), self.piece_counts)
        self.piece_row: Ints = numbers_in(pieces.flatten())
        ends = np.roll(self.piece_row, -1).astype(np.int64)
        ends[(self.first_piece + self.piece_counts - 1)[self.piece_counts > 0]] = self.rows[
            self.piece_counts > 0
        ]
        self.piece_rows: Ints = ends - self.piece_row
        # Each shard starts a word of a RowSet, so its bits are the same in any manifest.
        padded = -(-numbers_in(shards["rows"]).astype(np.int64) // WORD) * WORD
        self.shard_start: Ints = np.cumsum(padded) - padded
        self.first_row: Ints = self.shard_start[self.shard_of]
        """The number of each file's first row, among the `row_count` of all shards."""
        self.row_count = int(padded.sum())
        self._piece_keys: Ints = self.piece_file << 32 | self.piece_row

    @classmethod
    def of(cls, manifest: Manifest) -> "FileTable":
        return cls(manifest.shards, manifest.files, manifest.header.datasets, manifest.roots)

    def of_part(self, part: str) -> Ints:
        """For each shard, the index of its file of this part, or -1."""
        found = np.flatnonzero(among(self.table["part"], [part]))
        indexes = np.full(self.shard_count, -1, np.int64)
        indexes[self.shard_of[found]] = found
        return indexes

    def alike(self, files: Ints, datasets: Ints) -> list[Ints]:
        """Groups of places whose files agree in dataset, format and access. -1 is in none."""
        places = np.flatnonzero((files >= 0) & (datasets >= 0))
        kinds = numbers_in(self.table["format"].combine_chunks().dictionary_encode().indices)
        traits = np.stack([datasets, kinds[files], self.cached[files], self.remote[files]])
        places = places[np.lexsort(traits[:, places])]
        changes = np.diff(traits[:, places]).any(axis=0)
        return np.split(places, np.flatnonzero(changes) + 1) if len(places) else []

    def pieces_of(self, files: Ints, rows: Ints) -> Ints:
        if len(self.piece_file) == self.table.num_rows:
            return files
        return self._piece_keys.searchsorted(files << 32 | rows, "right") - 1

    def spans(self, files: Ints, at: Locations) -> tuple[Ints, Ints]:
        """Where these records start and end in their files."""
        starts = at.offsets.astype(np.int64, copy=False)
        ends = starts + at.lengths
        if ((starts | ends) < 0).any() or (ends > self.sizes[files]).any():
            raise RowError("the manifest places it outside the file")
        return starts, ends

    def each_file(self, indexes: Ints) -> list[File]:
        return [self.entry(index).file for index in indexes.tolist()]

    @cached_property
    def _rows(self) -> list[tuple[Any, ...]]:
        """Converting a file at a time would take ten times as long."""
        names = "root", "path", "size", "mtime_ns", "hash", "format", "part", "pieces", "extra"
        columns = [self.table[name].to_pylist() for name in (*names, "cached", "cache_bytes")]
        datasets = texts_in(self._datasets)[self.shard_of]
        return list(zip(*columns, datasets.tolist(), strict=True))

    def identity(self, index: int) -> tuple[Any, ...]:
        """All that a file's rows depend on, as it was indexed."""
        root, *facts, part, pieces, extra, _, _, dataset = self._rows[index]
        options = "" if part else self._spelled_options[dataset]
        return self._roots[root], facts, pieces, extra, options, int(self.rows[index])

    @cached_property
    def _spelled_options(self) -> dict[str, str]:
        return {name: repr(options) for name, options in self._options.items()}

    def check(self, index: int, cache: Cache) -> None:
        """`entry(index).check`, but quick for a local file that has its size and time."""
        root, path, size, mtime_ns, *_ = self._rows[index]
        with suppress(OSError):
            if not (self.remote[index] or self.has_companions[index]):
                now = os.stat(os.path.join(self._roots[root], path))
                if (now.st_size, now.st_mtime_ns) == (size, mtime_ns):
                    return
        self.entry(index).check(cache)

    def of_shard(self, shard: int) -> ShardFile:
        return self.entry(int(self._own_files[shard]))

    @cached_property
    def _own_files(self) -> Ints:
        return self.of_part("")

    def entry(self, index: int) -> ShardFile:
        if index not in self._entries:
            (row,) = self.table.slice(index, 1).to_pylist()
            dataset = self._datasets[self.shard_of[index]].as_py()
            options = Options() if row["part"] else self._options[dataset]
            layout = Layout(
                row["cached"], row["cache_bytes"], row["pieces"], json.loads(row["extra"])
            )
            path = paths.resolve(self._roots[row["root"]], row["path"])
            stamp = Stamp(row["size"], row["mtime_ns"], row["hash"])
            file = File(path, options, layout)
            # Files are listed shard by shard, so a shard's first sidecar comes right after it.
            counted_by = "" if stamp.hash else self.entry(index + 1).file.path
            rows, cached = int(self.rows[index]), bool(self.cached[index])
            self._entries[index] = ShardFile(
                file, row["format"], row["root"], stamp, rows, cached, counted_by, self._roots
            )
        return self._entries[index]
