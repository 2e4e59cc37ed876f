"""The files behind a list of shards: where they are, and whether they are still the same."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from loaders import formats, storage
from loaders.cache import Cache, key_of
from loaders.columns import Ints
from loaders.errors import ShardcatError, reason
from loaders.formats.base import Fields, File, Layout, Options, RecordFormat
from loaders.manifest.file import shard_positions
from loaders.manifest.header import DatasetInfo
from loaders.storage import Stamp

_REBUILD = "Run `catalog build` again and remake the manifest, or restore the file."


@dataclass(frozen=True)
class Entry:
    """One shard or sidecar, as it was indexed."""

    file: File
    format: str
    root: str
    stamp: Stamp
    rows: int

    def check(self, cache: Cache) -> Stamp:
        """Refuse a file that is not the one indexed. Returns its present size and time."""
        path, then = self.file.path, self.stamp
        try:
            now = storage.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            raise ShardcatError(
                f"{path} is missing. If the data has moved, pass "
                f"roots={{{self.root!r}: '/its/new/folder'}}; otherwise restore the file."
            ) from None
        if now.size != then.size:
            raise ShardcatError(
                f"{path} has changed since it was indexed: it had {then.size:,} bytes and has "
                f"{now.size:,}. {_REBUILD}"
            )
        if now.mtime_ns != then.mtime_ns and not (
            then.hash
            and cache.once(key_of(path, now, then), lambda: storage.stamp(path).hash == then.hash)
        ):
            what = "its content differs" if then.hash else "it has a new modification time"
            raise ShardcatError(f"{path} has changed since it was indexed: {what}. {_REBUILD}")
        return now

    def open_piece(
        self, piece: int, fields: Fields, cache: Cache
    ) -> tuple[list[pa.RecordBatch], int, bool]:
        """A piece's mapped batches, the cache bytes they pin, and whether it was ready to map."""
        now, file, module = self.check(cache), self.file, formats.get(self.format)
        bounds = [*file.layout.pieces, self.rows]

        def counted() -> Iterator[pa.RecordBatch]:
            rows, wanted = 0, bounds[piece + 1] - bounds[piece]
            with reading(file.path, self.format):
                for batch in module.batches(file, piece, fields):
                    rows += batch.num_rows
                    yield batch
            if rows != wanted:
                by = "the index says" if self.stamp.hash else "its sidecars have"
                raise ShardcatError(
                    f"{file.path} has {rows:,} rows but {by} {wanted:,}. {_REBUILD}"
                )

        if not file.layout.cached:
            return list(counted()), 0, True
        subset = None if fields is None or isinstance(module, RecordFormat) else sorted(fields)
        key = key_of(
            _CACHE_VERSION, file.path, now, self.stamp.hash, self.format, file.options, bounds,
            piece, subset, file.layout.extra,
        )  # fmt: skip
        return cache.batches(key, counted)


_CACHE_VERSION = 1  # Raise it whenever a format's `batches` give something else.


@contextmanager
def reading(path: str, format_name: str) -> Iterator[None]:
    """Turn another library's complaint about a file's content into an error that names it."""
    try:
        yield
    except (OSError, ValueError, EOFError, pa.ArrowException) as error:
        if isinstance(error, ShardcatError):
            raise
        if getattr(error, "errno", None):
            raise UnreadableError(
                f"Cannot read {path}: {reason(error)}. Check the file and its disk."
            ) from error
        raise ShardcatError(
            f"{path} cannot be read as {format_name}: {reason(error)}. Repair or replace the file."
        ) from error


class UnreadableError(ShardcatError):
    """The system failed to read a file, which may pass."""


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
            path = os.path.normpath(os.path.join(self._roots[row["root"]], row["path"]))
            stamp = Stamp(row["size"], row["mtime_ns"], row["hash"])
            file = File(path, options, layout)
            self._entries[index] = Entry(
                file, row["format"], row["root"], stamp, int(self.rows[index])
            )
        return self._entries[index]
