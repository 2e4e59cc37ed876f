"""The files behind a list of shards: where each is, how it is read, and whether it has changed."""

import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaders import formats
from loaders.arrays.columns import Array, Ints
from loaders.arrays.plain import among, numbers_in, texts_in
from loaders.arrays.row_set import WORD
from loaders.errors import RowError, ShardcatError
from loaders.formats.base import File, Layout, Options
from loaders.formats.spans import Spans, spans_in
from loaders.manifest.file import Locations, Manifest
from loaders.manifest.header import ROW_MASK, DatasetInfo, shard_positions
from loaders.manifest.pieces import Pieces
from loaders.read.shard_file import ShardFile
from loaders.storage import LIVE, SUMMED, Stamp, paths, zips
from loaders.storage.scattered import Seen
from loaders.storage.zips.archive import OnDisk

RECHECK_SECONDS = 1.0
_LEAST_PIECE_BYTES = 64 << 10  # Below it, requests and maps cost more than they spare.


class Identity(NamedTuple):
    """All that a file's rows depend on, as it was indexed."""

    place: tuple[str, str]
    """Its root's folder, and its path from there."""
    stamp: tuple[Any, ...]
    format: str
    pieces: list[int]
    extra: str
    options: str
    rows: int


class FileTable:
    """The `files` of an inventory by index. Their pieces are numbered across all of them."""

    def __init__(
        self,
        shards: pa.Table,
        files: pa.Table,
        datasets: Sequence[DatasetInfo],
        roots: Mapping[str, str],
        piece_starts: Callable[[], Ints] | None = None,
    ) -> None:
        """`piece_starts` gives those of the order's pieces, each as `shard << 32 | row`, sorted."""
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
        is_member = numbers_in(pc.starts_with(files["hash"], SUMMED))
        self._needs_more = self.has_companions | is_member
        """Whether a file can be damaged or changed, and have the same size and time."""
        self._places_in_zips: dict[int, tuple[int, int]] = {}
        self.cached: Array = numbers_in(files["cached"]) | copied
        self.cache_bytes: Ints = np.maximum(numbers_in(files["cache_bytes"]), copied * self.sizes)
        kept_in = [f"{dataset.name}.annotations" for dataset in datasets]
        self._by_range = self.remote & among(files["root"], kept_in) & ~among(files["part"], [""])
        if piece_starts and self._by_range.any():
            self.table = self._with_shards_pieces(piece_starts())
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
        self._paths = np.empty(files.num_rows, object)
        self._has_path, self._is_fresh, self._was_checked = np.zeros((3, files.num_rows), bool)
        self._expires = 0.0
        self._times: Ints = numbers_in(files["mtime_ns"]).copy()
        """When each file was indexed, or the later time at which its hash was found to match."""

    @classmethod
    def of(cls, manifest: Manifest) -> "FileTable":
        listed = manifest.shards, manifest.files, manifest.header.datasets, manifest.roots
        return cls(*listed, lambda: Pieces(manifest).starts)

    def _with_shards_pieces(self, starts: Ints) -> pa.Table:
        """Cut annotations in buckets where their shards are, so a lane fetches only its own."""
        firsts, ends = (starts.searchsorted((self.shard_of + n) << 32) for n in (0, 1))
        counts, pieces = ends - firsts, self.table["pieces"].to_pylist()
        is_cut = self._by_range & (counts > 1) & (self.sizes >= counts * _LEAST_PIECE_BYTES)
        for index in np.flatnonzero(is_cut).tolist():
            pieces[index] = (starts[firsts[index] : ends[index]] & ROW_MASK).tolist()
        field = self.table.field("pieces")
        place = self.table.schema.get_field_index("pieces")
        return self.table.set_column(place, field, pa.array(pieces, field.type))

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

    @cached_property
    def media_spans(self) -> dict[int, Spans]:
        """By file, for those whose rows are spans of recordings."""
        return dict(spans_in(self.table))

    def each_file(self, indexes: Ints) -> list[File]:
        return [self.entry(index).file for index in indexes.tolist()]

    @cached_property
    def _rows(self) -> list[tuple[Any, ...]]:
        """Converting a file at a time would take ten times as long."""
        names = "size", "mtime_ns", "hash", "format", "part", "pieces", "extra"
        columns = [self.table[name].to_pylist() for name in names]
        datasets = texts_in(self._datasets)[self.shard_of]
        return list(zip(*columns, datasets.tolist(), strict=True))

    def identity(self, index: int) -> Identity:
        roots, relative = self._places
        *stamp, format, part, pieces, extra, dataset = self._rows[index]
        options = "" if part else self._spelled_options[dataset]
        place, rows = (self._roots[roots[index]], relative[index]), int(self.rows[index])
        return Identity(place, tuple(stamp), format, pieces, extra, options, rows)

    @cached_property
    def _spelled_options(self) -> dict[str, str]:
        return {name: repr(options) for name, options in self._options.items()}

    @cached_property
    def _places(self) -> tuple[list[str], list[str]]:
        """Apart from `_rows`, whose many tuples and lists would delay each worker's first batch."""
        return self.table["root"].to_pylist(), self.table["path"].to_pylist()

    def paths(self, files: Ints) -> list[str]:
        if not (known := self._has_path[files]).all():
            roots, relative = self._places
            for index in np.unique(files[~known]).tolist():
                self._paths[index] = paths.resolve(self._roots[roots[index]], relative[index])
                self._has_path[index] = True
        found: list[str] = self._paths[files].tolist()
        return found

    def check(self, files: Ints) -> None:
        """Refuse any of these that has changed, unless it was looked at in the last second."""
        if time.monotonic() > self._expires:
            self._is_fresh[:] = False
            self._expires = time.monotonic() + RECHECK_SECONDS
        if not (is_fresh := self._is_fresh[files]).all():
            self.check_now(np.unique(files[~is_fresh]))

    def check_once(self, files: Ints) -> None:
        """The same, unless it has been looked at at all."""
        self.check_now(np.unique(files[~self._was_checked[files]]))

    def check_now(self, files: Ints) -> None:
        """A batch may touch a file for each row, so one that is as expected costs just a `stat`.

        Any other is left to `ShardFile.check`, which decides and explains.
        """
        is_slow = self.remote[files] | self.has_companions[files]
        local = files[~is_slow]
        doubtful = local[self._differ(local, list(map(_look, self.paths(local))))]
        for index in (*files[is_slow].tolist(), *doubtful.tolist()):
            self._check_fully(index)
        self._is_fresh[files] = self._was_checked[files] = True

    def checked(self, index: int) -> ShardFile:
        """A file that has just been checked. Reads of an object are of the version that passed."""
        if not self.remote[index]:
            self.check_now(np.array([index]))
            return self.entry(index)
        entry = self.entry(index).pinned()
        self._times[index] = entry.check().mtime_ns
        self._is_fresh[index] = self._was_checked[index] = True
        return entry

    def check_seen(self, files: Ints, seen: list[Seen]) -> None:
        """Refuse any of these files that was another when it was read."""
        self.check(files[self._needs_more[files]])
        places = np.flatnonzero(self._differ(files, seen)).tolist()
        for index, then in dict.fromkeys((int(files[place]), seen[place]) for place in places):
            if self._check_fully(index) != then:
                raise changed_while_read(self.entry(index).file.path)

    def _differ(self, files: Ints, seen: list[Seen]) -> Array:
        found = np.fromiter(chain.from_iterable(seen), np.int64, 2 * len(seen))
        differ: Array = (found[::2] != self.sizes[files]) | (found[1::2] != self._times[files])
        return differ

    def _check_fully(self, index: int) -> Seen:
        now = self.entry(index).check()
        self._times[index] = now.mtime_ns
        if not self.cached[index] and not self.remote[index]:
            self._check_place(index)
        return now.size, now.mtime_ns

    def _check_place(self, index: int) -> None:
        """If a zip is overwritten and a member moves in it, that member's map shows other bytes."""
        entry = self.entry(index)
        with entry.reading():
            member = zips.member(entry.file.path, LIVE)
            if not member or not isinstance(version := member.archive.version, OnDisk):
                return
            now = version.inode, member.start if member.is_stored else -1
        then = self._places_in_zips.get(index, now)
        if then[0] == now[0] and then[1] not in (now[1], -1):
            raise ShardcatError(
                f"{member.archive.path} was overwritten while it was read. Open the manifest "
                "again. To replace a zip that is in use, rename the new one over it."
            )
        self._places_in_zips[index] = now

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
            facts = stamp, rows, cached, counted_by, self._roots, bool(self._by_range[index])
            self._entries[index] = ShardFile(file, row["format"], row["root"], *facts)
        return self._entries[index]


def changed_while_read(path: str) -> ShardcatError:
    return ShardcatError(f"{path} changed while it was read. Run `catalog build` again.")


def _look(path: str) -> Seen:
    try:
        status = os.stat(path)
    except OSError:
        return -1, -1
    return status.st_size, status.st_mtime_ns
