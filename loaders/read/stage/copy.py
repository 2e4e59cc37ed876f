"""What the cache keeps of some files that are alike: which fields, and how to decode them."""

import json
from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa

from loaders import storage
from loaders.arrays.columns import Array, Ints
from loaders.arrays.offsets import are_sound
from loaders.arrays.subset import taken
from loaders.formats.base import Format, record_batch
from loaders.read.files import FileTable, Identity
from loaders.storage.cache import Cache
from loaders.storage.sealed import SealedMaps

_VERSION = 5  # Raise it whenever a format's `batches` give something else.
_WORTH_NARROWING = 0.8


def name_of(file: Identity) -> str:
    """A build can tell it, since it leaves out what a manifest adds from the file's path."""
    extra = json.loads(file.extra)
    extra.pop("inferred", None)
    return storage.digest(_VERSION, extra, *file._replace(extra=""))


def entry_key(spans: list[tuple[str, int, int, str]], fields: Collection[str] | None) -> str:
    """Each span has a file's name, a start, an end, and a digest of its kept rows or '' for all."""
    return storage.digest(spans, fields and sorted(fields))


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
        self._names: dict[int, str] = {}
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

    @property
    def stops_early(self) -> bool:
        """Whether a piece is decoded only as far as the wanted rows. Compressed text never is."""
        return self.is_decoded and bool(self._format.batches_with) and not self._format.parse

    def row_bytes(self, files: Ints) -> Array:
        """The estimate for a row of each file."""
        table = self.table
        sizes = table.cache_bytes[files] if self.is_decoded else table.sizes[files]
        found: Array = self._share * sizes / np.maximum(table.rows[files], 1)
        return found

    def name(self, file: int) -> str:
        """Differs for files whose pieces may differ. It takes no look at the file."""
        if file not in self._names:
            self._names[file] = name_of(self.table.identity(file))
        return self._names[file]

    def decode(
        self, piece: int, rows: Ints | None, guard: SealedMaps | None = None
    ) -> Iterator[pa.RecordBatch]:
        """These sorted rows of a piece, counted from its file's start, or all of its rows.

        With a `guard`, the checksums of a sealed file's values are left to it.
        """
        table = self.table
        file = int(table.piece_file[piece])
        entry, fields = table.checked(file), None if self._format.parse else self.fields
        own = piece - int(table.first_piece[file])
        # To their end in any case: only there are the row count and a stream's checksum known.
        for start, batch in entry.batches_from(own, fields, guard, rows):
            if rows is not None:
                if not all(map(are_sound, batch.columns)):
                    del batch  # A traceback that printed it could crash.
                    raise entry.file.bad("has damaged Arrow offsets")
                first, last = rows.searchsorted([start, start + batch.num_rows])
                batch = taken(batch, rows[first:last] - start)
            if self._format.narrow and self.fields is not None:
                batch = record_batch(self._format.narrow(batch[0].to_pylist(), self.fields))
            yield batch
