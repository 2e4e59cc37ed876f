"""What the cache keeps of some files that are alike: which fields, and how to decode them."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa

from loaders import storage
from loaders.arrays.columns import Array, Ints
from loaders.arrays.offsets import are_sound
from loaders.arrays.subset import taken
from loaders.formats.base import Format, record_batch
from loaders.read.files import FileTable
from loaders.storage.cache import Cache
from loaders.storage.sealed import SealedMaps

_VERSION = 5  # Raise it whenever a format's `batches` give something else.
_WORTH_NARROWING = 0.8


class Copy:
    def __init__(
        self,
        table: FileTable,
        cache: Cache,
        format: Format,
        fields: frozenset[str] | None,
        share: float,
        is_decoded: bool,
    ) -> None:
        """`fields` of None is all of them, and `share` is their part of a file's bytes."""
        if format.parse and not (format.narrow and share < _WORTH_NARROWING):
            fields = None
        self.table, self.cache, self._format, self.fields = table, cache, format, fields
        self._share = 1.0 if fields is None else share
        self.is_decoded = is_decoded
        """False for files that could be read in place, were they not too many to map."""
        self.files: Ints = np.zeros(0, np.int64)
        self.users: tuple[str, ...] = ()
        """The reference columns whose rows are read from it, and '' for the manifest's own."""

    def serve(self, user: str, files: Ints) -> None:
        self.files, self.users = np.union1d(self.files, files), tuple(sorted({*self.users, user}))

    @cached_property
    def file_of(self) -> Ints:
        """For each shard, its file of this copy, or -1."""
        found = np.full(self.table.shard_count, -1)
        found[self.table.shard_of[self.files]] = self.files
        return found

    @cached_property
    def scratch_bytes(self) -> int:
        """The most that decoding one file may take on disk besides its entry."""
        if self._format.streams or not self.is_decoded:
            return 0
        return int((self.table.sizes + self.table.cache_bytes)[self.files].max())

    def row_bytes(self, files: Ints) -> Array:
        """The estimate for a row of each file."""
        table = self.table
        sizes = table.cache_bytes[files] if self.is_decoded else table.sizes[files]
        found: Array = self._share * sizes / np.maximum(table.rows[files], 1)
        return found

    def name(self, file: int) -> str:
        """Differs for files whose pieces may differ. It takes no look at the file."""
        return storage.digest(_VERSION, self.table.identity(file))

    def decode(
        self, piece: int, rows: Ints | None, guard: SealedMaps | None = None, are_few: bool = False
    ) -> Iterator[pa.RecordBatch]:
        """These sorted rows of a piece, counted from its file's start, or all of its rows.

        With a `guard`, the checksums of a sealed file's values are left to it. Where the rows
        `are_few`, only their row groups are decoded.
        """
        table = self.table
        file = int(table.piece_file[piece])
        entry, fields = table.checked(file), None if self._format.parse else self.fields
        own = piece - int(table.first_piece[file])
        # To the end in any case: only there are the row count and a stream's checksum known.
        for start, batch in entry.batches_from(own, fields, guard, rows if are_few else None):
            if rows is not None:
                if not all(map(are_sound, batch.columns)):
                    del batch  # A traceback that printed it could crash.
                    raise entry.file.bad("has damaged Arrow offsets")
                first, last = rows.searchsorted([start, start + batch.num_rows])
                batch = taken(batch, rows[first:last] - start)
            if self._format.narrow and self.fields is not None:
                batch = record_batch(self._format.narrow(batch[0].to_pylist(), self.fields))
            yield batch
