"""One file as it was indexed: whether it is still the same, and its rows as Arrow."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa

from loaders import formats, storage
from loaders.arrays.columns import Ints
from loaders.arrays.offsets import are_sound
from loaders.errors import ShardcatError
from loaders.formats import arrow
from loaders.formats.base import Fields, File, Format
from loaders.manifest.values import as_stream, output_digests
from loaders.read.arrow_ranges import rows_between
from loaders.storage import Snapshot, Stamp, paths, zips
from loaders.storage.cache import Cache
from loaders.storage.objects import Extent
from loaders.storage.sealed import SEALED, DamagedResultError, Sealed, SealedMaps, was_found_damaged
from loaders.storage.zips.archive import OnDisk

WHOLE_HASH = "whole_hash"
"""In a layout's `extra`: the hash of every byte, for a large file that its build read whole."""
ZIP_TIME = "zip_time"
"""In a layout's `extra`: the time that a member's zip had, when the member was found whole."""

_REBUILD = "Run `catalog build` again and remake any manifest of it, or restore the file."


@dataclass(frozen=True)
class ShardFile:
    """One shard or sidecar, as it was indexed."""

    file: File
    format_name: str
    root: str
    stamp: Stamp
    rows: int
    cached: bool
    counted_by: str = ""
    """For a shard that was never opened: the sidecar that its row count is from."""
    roots: Mapping[str, str] = field(default_factory=dict)
    """Where each root is now, for the files that its rows name."""
    by_range: bool = False
    """It is an annotation in a bucket, of which only the wanted rows and columns are fetched."""

    @property
    def format(self) -> Format:
        return formats.get(self.format_name)

    @property
    def folder(self) -> str:
        """Where the paths in its values start from."""
        return os.path.dirname(self.file.path)

    def reading(self) -> AbstractContextManager[None]:
        return storage.reading(self.file.path, self.format_name)

    def check(self, trust_time: bool = True) -> Stamp:
        """Refuse a file that is not the one indexed. Returns its present size and time."""
        with self.reading():
            if not trust_time and self.file.layout.extra.keys() & {SEALED, "inputs"}:
                self._check(self.file.path, self.stamp, trust_time=True)
                self._check_values()
            now = self._check(self.file.path, self.stamp, trust_time)
            # A shard that was never opened has no stamps of them.
            for path, then in self.file.companions(self.format.companions(self.file.path)).items():
                self._check(path, then, trust_time)
            return now

    def check_result(self) -> None:
        """`check` of every byte, for an annotation that is to be kept.

        A store guards its objects itself, so one is fetched only if a reader has refused it.
        """
        path = self.file.path
        self.check(trust_time=paths.is_url(path) and not was_found_damaged(path))

    def _check_values(self) -> None:
        path, extra = self.file.path, self.file.layout.extra
        if SEALED in extra:
            Sealed(path, storage.map_file(path, self.file.lookup), extra[SEALED]).check_all()
        elif self.stamp.size > storage.WHOLE_HASH_BYTES:
            content = storage.map_file(path, self.file.lookup)
            if not _has_outputs(content, extra["outputs"]):
                raise DamagedResultError.of(path, "its values do not match their digests")

    def _changed(self, path: str, how: str) -> ShardcatError:
        remedy = _REBUILD
        if "outputs" in self.file.layout.extra:
            remedy = remedy.replace("`catalog build`", "`catalog annotate`")
        return ShardcatError(f"{path} has changed since it was indexed: {how}. {remedy}")

    def _check(self, path: str, then: Stamp, trust_time: bool) -> Stamp:
        if self.format.folder and paths.is_url(path):
            return self.stamp  # A store has no folders to look up.
        lookup = self.file.lookup
        try:
            member = None if self.format.folder else zips.member(path, lookup, fresh=not trust_time)
            now = storage.stat(path, lookup)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise ShardcatError(
                f"{path} is missing. If the data has moved, pass "
                f"roots={{{self.root!r}: '/its/new/folder'}}; otherwise restore the file."
            ) from None
        if self.format.folder:
            return self.stamp  # Each file is checked as it is read.

        whole: str = self.file.layout.extra.get(WHOLE_HASH, "") if path == self.file.path else ""

        def same_hash() -> bool:
            is_tag = then.hash.startswith(storage.TAGGED)
            if is_tag and not paths.is_url(path):
                return storage.has_tag(path, then.hash.removeprefix(storage.TAGGED))
            if then.hash.startswith(storage.SUMMED):
                return storage.checksum(path, lookup) == then.hash
            # Only a full check is worth fetching all of an object.
            if whole and not (trust_time and paths.is_url(path)):
                return storage.whole_hash(path, lookup) == whole
            return storage.stamp(path, lookup, by_content=not is_tag).hash == then.hash

        if now.size != then.size:
            raise self._changed(path, f"it had {then.size:,} bytes and has {now.size:,}")
        if not then.hash:
            if not now.looks_like(then):
                raise self._changed(path, "it has a new modification time")
        elif not trust_time:
            if not same_hash():
                hidden = ", though not its time, so `touch` it" if now.looks_like(then) else ""
                raise self._changed(path, f"its content differs{hidden}")
        elif not now.looks_like(then) and not Cache().once(
            storage.digest(path, now, then, whole), same_hash
        ):
            by_tag = then.hash.startswith(storage.TAGGED)
            raise self._changed(
                path, "it does not match its ETag" if by_tag else "its content differs"
            )
        if member:
            self._check_member(member, trust_time)
        return now

    def _check_member(self, member: zips.Member, trust_time: bool) -> None:
        """A member's stamp is only what its zip says of it, and damage leaves that as it was."""
        version, built = member.archive.version, self.file.layout.extra.get(ZIP_TIME)
        if not trust_time:
            member.check()
        elif member.is_stored and isinstance(version, OnDisk) and version.mtime_ns != built:
            member.check_once()

    def pinned(self) -> "ShardFile":
        """The same file, whose checks and reads are all of one version if it is an object."""
        return replace(self, file=replace(self.file, lookup=Snapshot()))

    def extent(self) -> Extent:
        """Where it lies in a store, checked to be the one indexed."""
        path, pinned = self.file.path, self.pinned()
        with self.reading():
            zips.around(path, pinned.file.lookup, fresh=True)
            pinned.check()
            if found := storage.extent(path, pinned.file.lookup):
                return found
        raise self._changed(path, "it is deflated in its zip, so its rows cannot be read in place")

    def where(self, row: int) -> str:
        """A row, as messages name it."""
        if self.format.folder:
            return self.format.folder.member(self.file, row)
        return f"{self.file.path} row {row:,}"

    def all_batches(
        self, fields: Fields = None, span: range | None = None
    ) -> Iterator[pa.RecordBatch]:
        """The whole file or these rows in order, past the cache. Any Arrow code may take them."""
        batches: Iterator[pa.RecordBatch]
        if span is None or len(span) == self.rows:
            pieces = range(len(self.file.layout.pieces))
            batches = chain.from_iterable(self.piece_batches(piece, fields) for piece in pieces)
        else:
            batches = self._between(span, fields)
        for batch in (b if all(map(are_sound, b.columns)) else None for b in batches):
            if batch is None:
                raise self.file.bad("has damaged Arrow offsets")
            yield batch

    def _between(self, span: range, fields: Fields) -> Iterator[pa.RecordBatch]:
        """Whoever has a piece's last row reads to its end, where the checks are."""
        bounds = [*self.file.layout.pieces, self.rows]
        for piece, (first, end) in enumerate(pairwise(bounds)):
            if not len(rows := np.arange(max(first, span.start), min(end, span.stop))):
                continue
            for start, batch in self.batches_from(piece, fields, None, rows):
                if start >= span.stop:
                    break
                if (skipped := max(span.start - start, 0)) < len(batch):
                    yield batch.slice(skipped, span.stop - start - skipped)

    def batches_from(
        self, piece: int, fields: Fields, guard: SealedMaps | None, only: Ints | None
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        """A piece's batches, each with its first row. Those with none of `only` may be left out."""
        # A shard that was never opened must be read to its end, for its row count to be checked.
        if only is not None and self.format.batches_with and self.stamp.hash:
            with self.reading():
                if (some := self.format.batches_with(self.file, only, fields)) is not None:
                    yield from some
                    return
        start = self.file.layout.pieces[piece]
        for batch in self.piece_batches(piece, fields, guard):
            rows = batch.num_rows
            yield start, batch
            start += rows

    def piece_batches(
        self, piece: int, fields: Fields, guard: SealedMaps | None = None
    ) -> Iterator[pa.RecordBatch]:
        """A piece as its format gives it, with the row count checked."""
        first, end = [*self.file.layout.pieces, self.rows][piece : piece + 2]
        rows = 0
        with self.reading():
            if self.by_range:
                batches = rows_between(self.file, first, end, fields)
            elif SEALED in self.file.layout.extra:
                batches = arrow.batches(self.file, piece, fields, guard)
            else:
                batches = self.format.batches(self.file, piece, fields)
            for batch in batches:
                rows += batch.num_rows
                if rows <= end - first:
                    yield batch
        if rows != end - first:
            by = "the index says" if self.stamp.hash else f"its sidecar {self.counted_by} has"
            raise ShardcatError(
                f"{self.file.path} has {rows:,} rows but {by} {end - first:,}. {_REBUILD}"
            )


def _has_outputs(content: pa.Buffer, outputs: dict[str, str]) -> bool:
    """For a result with no checksums. Its digests are of bytes that pyarrow wrote, so they say
    nothing unless this pyarrow would write the whole file as that one did.
    """
    table = pa.ipc.open_stream(content).read_all()
    if not all(are_sound(chunk) for column in table.columns for chunk in column.chunks):
        return False
    return output_digests(table) == outputs or not as_stream(table).equals(content)
