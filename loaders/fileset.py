"""The files behind a list of shards: where they are, and whether they are still the same."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaders import formats, paths, storage
from loaders.cache import Cache
from loaders.columns import Array, Ints
from loaders.errors import ShardcatError, reason
from loaders.formats.base import Fields, File, Layout, Options, RecordFormat
from loaders.manifest.file import shard_positions
from loaders.manifest.header import DatasetInfo
from loaders.remote import files as objects
from loaders.remote.stores import Version
from loaders.storage import Stamp

_REBUILD = "Run `catalog build` again and remake the manifest, or restore the file."
_CACHE_VERSION = 1  # Raise it whenever a format's `batches` give something else.


@dataclass(frozen=True)
class Entry:
    """One shard or sidecar, as it was indexed."""

    file: File
    format: str
    root: str
    stamp: Stamp
    rows: int
    cached: bool
    counted_by: str = ""
    """For a shard that was never opened: the sidecar that its row count is from."""

    def check(self, cache: Cache, trust_time: bool = True) -> Stamp:
        """Refuse a file that is not the one indexed. Returns its present size and time."""
        with reading(self.file.path, self.format):
            return self._check(cache, trust_time)

    def _check(self, cache: Cache, trust_time: bool) -> Stamp:
        path, then = self.file.path, self.stamp
        if self.format == "images" and paths.is_url(path):
            return self._check_folder(trust_time)  # A store has no folders to look up.
        try:
            now = storage.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            raise ShardcatError(
                f"{path} is missing. If the data has moved, pass "
                f"roots={{{self.root!r}: '/its/new/folder'}}; otherwise restore the file."
            ) from None
        if self.format == "images":
            return self._check_folder(trust_time)

        def same_hash() -> bool:
            is_tag = then.hash.startswith(storage.TAGGED)
            if is_tag and not paths.is_url(path):
                return storage.has_tag(path, then.hash.removeprefix(storage.TAGGED))
            return storage.stamp(path, not is_tag).hash == then.hash

        if now.size != then.size:
            raise self._changed(f"it had {then.size:,} bytes and has {now.size:,}")
        if not then.hash:
            if not now.looks_like(then):
                raise self._changed("it has a new modification time")
        elif not trust_time:
            if not same_hash():
                hidden = ", though not its time, so `touch` it" if now.looks_like(then) else ""
                raise self._changed(f"its content differs{hidden}")
        elif not now.looks_like(then) and not cache.once(
            storage.digest(path, now, then), same_hash
        ):
            by_tag = then.hash.startswith(storage.TAGGED)
            raise self._changed("it does not match its ETag" if by_tag else "its content differs")
        return now

    def _check_folder(self, trust_time: bool) -> Stamp:
        """Each image is checked as it is read, so only a full check needs to look at them now."""
        if not trust_time:
            module = formats.get(self.format)
            assert isinstance(module, RecordFormat)
            for batch in module.batches(self.file, 0, None):
                for record in batch[0].to_pylist():
                    module.parse(record, None, self.file)
        return self.stamp

    def remote_version(self, cache: Cache) -> Version:
        """The version of an object, checked to be the one indexed."""
        with objects.remembering():
            self.check(cache)
            return objects.head(self.file.path)

    def where(self, row: int) -> str:
        """A row, as messages name it."""
        if self.format == "images":
            return os.path.join(self.file.path, list(self.file.layout.extra["images"])[row])
        return f"{self.file.path} row {row:,}"

    def _changed(self, how: str) -> ShardcatError:
        return ShardcatError(
            f"{self.file.path} has changed since it was indexed: {how}. {_REBUILD}"
        )

    def piece_batches(self, piece: int, fields: Fields) -> Iterator[pa.RecordBatch]:
        """A piece as its format gives it, with the row count checked."""
        first, end = [*self.file.layout.pieces, self.rows][piece : piece + 2]
        rows = 0
        with reading(self.file.path, self.format):
            for batch in formats.get(self.format).batches(self.file, piece, fields):
                rows += batch.num_rows
                if rows <= end - first:
                    yield batch
        if rows != end - first:
            by = "the index says" if self.stamp.hash else f"its sidecar {self.counted_by} has"
            raise ShardcatError(
                f"{self.file.path} has {rows:,} rows but {by} {end - first:,}. {_REBUILD}"
            )

    def open_piece(
        self, piece: int, fields: Fields, cache: Cache
    ) -> tuple[list[pa.RecordBatch], int, bool]:
        """A piece's mapped batches, the cache bytes they pin, and whether it was ready to map."""
        with objects.remembering():  # So the version of an object that is read is the one checked.
            return self._open_piece(piece, fields, cache)

    def _open_piece(
        self, piece: int, fields: Fields, cache: Cache
    ) -> tuple[list[pa.RecordBatch], int, bool]:
        now, file = self.check(cache), self.file
        if not self.cached:
            return list(self.piece_batches(piece, fields)), 0, True
        content = (file.path, now, self.stamp.hash, self.rows)
        cut = (self.format, file.options, file.layout.pieces, piece)
        key = storage.digest(_CACHE_VERSION, content, cut)
        # A copy of all columns serves for any of them.
        if fields is not None and not cache.has(key):
            return cache.batches(
                storage.digest(key, sorted(fields)), partial(self.piece_batches, piece, fields)
            )
        return cache.batches(key, partial(self.piece_batches, piece, None))


@contextmanager
def reading(path: str, format_name: str) -> Iterator[None]:
    """Turn another library's complaint about a file's content into an error that names it."""
    try:
        yield
    except (OSError, ValueError, EOFError, pa.ArrowException) as error:
        if isinstance(error, ShardcatError):
            raise
        if getattr(error, "errno", None):
            what = "the URL and the store" if paths.is_url(path) else "the file and its disk"
            raise UnreadableError(f"Cannot read {path}: {reason(error)}. Check {what}.") from error
        raise ShardcatError(
            f"{path} cannot be read as {format_name}: {reason(error)}. Repair or replace the file."
        ) from error


class UnreadableError(ShardcatError):
    """The system failed to read a file, which may pass."""


def _among(column: pa.ChunkedArray, names: Sequence[str]) -> Array:
    if not names:
        return np.zeros(len(column), bool)
    found: Array = pc.is_in(column, pa.array(names, column.type)).to_numpy()
    return found


class FileSet:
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
        self.shard_of: Ints = shard_positions(shards)[files["shard_id"].to_numpy()]
        self._datasets = shards["dataset"].combine_chunks()
        self._shard_count = shards.num_rows
        self.rows: Ints = shards["rows"].to_numpy()[self.shard_of].astype(np.int64)
        self._entries: dict[int, Entry] = {}
        uses = (
            shards[name].to_numpy()
            for name in ("selected", "referenced")
            if name in shards.schema.names
        )
        self.uses: Ints = sum(uses, np.zeros(shards.num_rows, np.int64))[self.shard_of]
        """How many rows a manifest takes from each file."""
        self.remote = _among(files["root"], [n for n, path in roots.items() if paths.is_url(path)])
        # Of a remote file, only records can be fetched on their own. All else is copied.
        copied = self.remote & ~_among(files["format"], formats.BY_OFFSET)
        self.cached: Array = files["cached"].to_numpy() | copied
        self.cache_bytes: Ints = np.maximum(
            files["cache_bytes"].to_numpy(), copied * files["size"].to_numpy()
        )
        pieces = self.table["pieces"].combine_chunks()
        self.piece_counts: Ints = np.diff(pieces.offsets.to_numpy()).astype(np.int64)
        self.first_piece: Ints = np.cumsum(self.piece_counts) - self.piece_counts
        self.piece_file: Ints = np.repeat(np.arange(files.num_rows), self.piece_counts)
        self.piece_row: Ints = pieces.flatten().to_numpy()
        self._piece_keys: Ints = self.piece_file << 32 | self.piece_row

    def of_part(self, part: str) -> Ints:
        """For each shard, the index of its file of this part, or -1."""
        found = np.flatnonzero(self.table["part"].to_numpy() == part)
        indexes = np.full(self._shard_count, -1, np.int64)
        indexes[self.shard_of[found]] = found
        return indexes

    def pieces_of(self, files: Ints, rows: Ints) -> Ints:
        if len(self.piece_file) == self.table.num_rows:
            return files
        return self._piece_keys.searchsorted(files << 32 | rows, "right") - 1

    def entry(self, index: int) -> Entry:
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
            rows = int(self.rows[index])
            self._entries[index] = Entry(
                file, row["format"], row["root"], stamp, rows, bool(self.cached[index]), counted_by
            )
        return self._entries[index]
