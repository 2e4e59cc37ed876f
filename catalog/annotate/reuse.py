"""Keep the result of each row whose inputs are as they were.

Beside a version's results, each shard has a file with a digest of every row's inputs, and the name
of the result that they gave. It goes by the shard's name, so it outlasts a rewrite of the shard.
Only speed depends on it: if it is missing or damaged, or its result is, the rows are computed.
"""

import json
import posixpath
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import xxhash

from catalog.annotate.inputs import stem_of
from catalog.annotate.row_digests import row_digests
from loaders import storage
from loaders.arrays.columns import Array, Ints
from loaders.errors import raise_if_machine
from loaders.order.permutation import Keys, key_from, scramble
from loaders.read.scan import Shard
from loaders.storage.atomic import publish

DIGESTS = ".digests"
_NOTES = b"shardcat.rows"


@dataclass(frozen=True)
class Read:
    """What a function read of a batch."""

    columns: tuple[str, ...]
    is_sure: bool
    """If not, it was not watched, and may have read `sample_id` too."""


Noted: TypeAlias = tuple[list[Read], Keys]
"""What was read of a range of rows, and their digests."""


class Inputs:
    """A batch, with the digests of its columns once they are needed."""

    def __init__(self, batch: pa.RecordBatch, salt: str) -> None:
        self._batch, self._salt, self._columns = batch, salt, dict[str, Keys]()

    def digests(self, read: Read) -> Keys:
        """0 stands for no digest, and matches nothing."""
        seed = key_from(self._salt, read.is_sure, *read.columns)
        digests = np.full(len(self._batch), seed, np.uint64)
        for name in read.columns:
            try:
                if name not in self._columns:
                    self._columns[name] = row_digests(self._batch[name])
            except (KeyError, ValueError, OverflowError, pa.ArrowNotImplementedError):
                return np.zeros_like(digests)  # It is gone, or Python cannot hold its values.
            digests = scramble(digests ^ self._columns[name])
        return digests | np.uint64(1)


@dataclass(frozen=True)
class _Earlier:
    table: pa.Table
    digests: Keys
    reads: list[Read]
    order: Ints | None
    """Sorts the digests, if the shard was rewritten and its rows may have moved."""

    def find(self, digests: Keys, rows: Ints) -> Ints:
        """For each, the earlier row with the same digest, or -1."""
        at = np.minimum(rows, len(self.digests) - 1)
        if self.order is not None:
            places = self.digests.searchsorted(digests, sorter=self.order)
            at = np.where(self.digests[at] == digests, at, self.order.take(places, mode="clip"))
        return np.where((self.digests[at] == digests) & (digests != 0), at, -1)


class Memory:
    """One shard's earlier results, and the digests of its present ones."""

    def __init__(
        self, shard: Shard, folder: str, earlier: str, is_declared: bool, salt: str
    ) -> None:
        """`is_declared` says that the annotator names its inputs. `salt` goes into each digest."""
        self._shard, self._salt, name = shard, salt, f"rows-{storage.digest(shard.name)}{DIGESTS}"
        self._path = f"{folder}/{name}"
        # A function that is offered all columns may act on which there are.
        offered = sorted(column.name for column in shard.dataset.columns if not column.part)
        self._offered = [] if is_declared else None if shard.dataset.unscanned else offered
        self._digests = np.zeros(shard.rows, np.uint64)
        self._reads: dict[Read, None] = {}
        self._earlier_path = f"{earlier}/{name}"

    @cached_property
    def _earlier(self) -> _Earlier | None:
        return self._load(self._earlier_path)

    def noted(self, span: range) -> Noted:
        return list(self._reads), self._digests[span.start : span.stop]

    @property
    def columns_read(self) -> set[str]:
        return {name for read in self._reads for name in read.columns}

    @property
    def hangs_on_ids(self) -> bool:
        """Whether some results hold only if the function does not read `sample_id`."""
        earlier = self._earlier
        if earlier is None or earlier.order is None:
            return False
        return not all(read.is_sure for read in earlier.reads)

    def inputs(self, batch: pa.RecordBatch) -> Inputs:
        return Inputs(batch, self._salt)

    def find(self, inputs: Inputs, rows: Ints, only_sure: bool = False) -> Ints:
        """For each row, where its earlier result is, or -1. Those that are found are noted."""
        found = np.full(len(rows), -1)
        self._digests[rows] = 0
        if (earlier := self._earlier) is None:
            return found
        for read in (read for read in earlier.reads if read.is_sure or not only_sure):
            at = earlier.find(digests := inputs.digests(read), rows)
            if (is_new := (found < 0) & (at >= 0)).any():
                found[is_new] = at[is_new]
                self.note(read, rows[is_new], digests[is_new])
        return found

    def results(self, at: Ints) -> dict[str, pa.Array]:
        assert self._earlier is not None
        table = self._earlier.table.take(at)
        return {name: table[name].combine_chunks() for name in table.schema.names}

    def note(self, read: Read, rows: Ints, digests: Array) -> None:
        self._reads[read], self._digests[rows] = None, digests

    def save(self, noted: list[Noted], result: str, content_hash: str) -> None:
        """After the result, so that a kill between the two leaves the last pair whole.

        `noted` is from the memories of all the shard's ranges, in order.
        """
        reads = dict.fromkeys(read for some, _ in noted for read in some)
        if not (digests := np.concatenate([digests for _, digests in noted])).any():
            return
        notes = {
            "result": posixpath.basename(result),
            "hash": content_hash,
            "offered": self._offered,
            "reads": [[read.columns, read.is_sure] for read in reads],
        }
        table = pa.table({"digest": digests}, metadata={_NOTES: json.dumps(notes)})
        with (
            publish(self._path, durable=False) as scratch,
            pa.OSFile(str(scratch), "wb") as sink,
            pa.ipc.new_stream(sink, table.schema) as writer,
        ):
            writer.write_table(table)

    def _load(self, path: str) -> _Earlier | None:
        try:
            if not storage.is_file(path):
                return None
            stored = pa.ipc.open_stream(storage.read_all(path)).read_all()
            stored.validate(full=True)
            notes = json.loads(stored.schema.metadata[_NOTES])
            has_moved = not notes["result"].startswith(stem_of(self._shard))
            if has_moved and (self._offered is None or notes["offered"] != self._offered):
                return None
            content = storage.map_file(f"{posixpath.dirname(path)}/{notes['result']}")
            if hash_of(content) != notes["hash"]:
                return None
            digests = stored["digest"].to_numpy()
            reads = [Read(tuple(columns), is_sure) for columns, is_sure in notes["reads"]]
        except (OSError, ValueError, LookupError, TypeError, pa.ArrowException) as error:
            raise_if_machine(error, path)
            return None
        table = pa.ipc.open_stream(content).read_all()
        # Arrow cannot take rows from views.
        if len(digests) != len(table) or any("_view" in str(kind) for kind in table.schema.types):
            return None
        return _Earlier(
            table, digests, reads, digests.argsort(kind="stable") if has_moved else None
        )


def hash_of(content: pa.Buffer) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def sure_read(columns: Collection[str]) -> Read:
    """A result that comes from no column, such as a random one, belongs to its row."""
    return Read(tuple(sorted(columns or ["sample_id"])), True)
