"""Join the texts whose MinHash signatures agree in a band, and in enough of all their hashes.

Each shard's signatures are kept in a file beside its annotations.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa

from catalog.annotate.dedup.groups import Sets
from catalog.annotate.inputs import ORIGIN, is_from, origin_of, state_of
from catalog.annotate.text.column import text_slices
from catalog.annotate.text.ngrams import HASHES, minhash
from catalog.annotate.text.scripts import are_unspaced, with_spaces
from catalog.db.connection import in_memory
from catalog.db.records import Dataset
from catalog.db.sqltext import script
from catalog.jobs.pool import Team
from loaders import storage
from loaders.arrays.columns import Array, Ints
from loaders.errors import ShardcatError, raise_if_machine
from loaders.manifest.header import ROW_MASK
from loaders.order.permutation import scramble
from loaders.read.scan import Shard
from loaders.storage.atomic import publish
from loaders.storage.paths import is_url
from loaders.storage.scratch import long_array

VERSION = 2
"""Of the words and hashes in catalog/annotate/text/."""
_FOUND_AT_THRESHOLD = 0.9
_PAIRS_AT_ONCE = 1 << 16
_ROWS_AT_ONCE = 1 << 17
_TEXTS_AT_ONCE = 1024
_TYPE = pa.list_(pa.uint16(), HASHES)
_SCHEMA = pa.schema({"row": pa.uint32(), "signature": _TYPE, "is_unspaced": pa.bool_()})


@dataclass(frozen=True)
class Signing:
    shard: Shard
    column: str
    folder: str

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.shard.id}-{state_of([self.shard], self.column)}.arrows"

    def is_done(self) -> bool:
        try:
            with storage.open_file(self.path) as file:
                is_ours = is_from(self.shard, pa.ipc.open_stream(file).schema)
            # An object appears whole or not at all, so it is not fetched to count its rows.
            if is_url(self.path) or not is_ours:
                return is_ours
            return sum(map(len, self._batches())) == self.shard.good_rows
        except (OSError, pa.ArrowException) as error:
            if is_url(self.path):
                raise_if_machine(error, self.path)
            return False

    def read(self) -> list[pa.RecordBatch]:
        """Of `_SCHEMA`. The signature is null for a text with no words."""
        with storage.reading(self.path, "signatures"):
            batches = self._batches()
        if sum(map(len, batches)) != self.shard.good_rows:
            raise ShardcatError(f"{self.path} is cut short. Delete it, and run the command again.")
        return batches

    def _batches(self) -> list[pa.RecordBatch]:
        return list(pa.ipc.open_stream(storage.map_file(self.path)))


def folder_of(dataset: Dataset, catalog_id: str, column: str) -> str:
    """That of a column's signatures, from the root of the dataset's annotations."""
    return f"{dataset.id}/{storage.digest(catalog_id, 'minhash', column, VERSION)}"


def signatures_in(batch: pa.RecordBatch) -> tuple[Array, Array]:
    """The rows of a stored batch that have a signature, and those."""
    filled = batch.drop_null()
    return filled["row"].to_numpy(), filled["signature"].flatten().to_numpy().reshape(-1, HASHES)


def has_unspaced(batch: pa.RecordBatch) -> bool:
    """Whether a dictionary found the words of any text in a stored batch."""
    return bool(batch["is_unspaced"].true_count)


def sign(task: Signing, team: Team | None) -> None:
    """It touches no database, so it can run anywhere."""
    shard, batches = task.shard, _signed(task, None)
    if team:
        spans = team.spans(shard.rows, shard.size, _TEXTS_AT_ONCE)
        batches = chain.from_iterable(team.map(partial(_all_signed, task), spans))
    with (
        publish(task.path) as scratch,
        pa.OSFile(str(scratch), "wb") as sink,
        pa.ipc.new_stream(sink, _SCHEMA.with_metadata({ORIGIN: origin_of(shard)})) as writer,
    ):
        for batch in batches:
            writer.write_batch(batch)


def _all_signed(task: Signing, span: range) -> list[pa.RecordBatch]:
    return list(_signed(task, span))


def _signed(task: Signing, span: range | None) -> Iterator[pa.RecordBatch]:
    for batch in task.shard.batches([task.column], _TEXTS_AT_ONCE, span=span):
        try:
            signed = list(map(_signatures, text_slices(batch, task.column)))
        except ShardcatError as error:
            raise type(error)(f"{task.shard.path}: {error}") from None
        rows = (batch["sample_id"].to_numpy() & ROW_MASK).astype(np.uint32)
        columns = (pa.concat_arrays(parts) for parts in zip(*signed, strict=True))
        yield pa.record_batch([rows, *columns], schema=_SCHEMA)


def _signatures(texts: pa.Array) -> tuple[pa.Array, pa.Array]:
    hashes, has_words = minhash(with_spaces(texts, is_unspaced := are_unspaced(texts)))
    lists = pa.FixedSizeListArray.from_arrays(
        pa.array(hashes.ravel()), type=_TYPE, mask=pa.array(~has_words)
    )
    return lists, pa.array(is_unspaced)


def band_width(threshold: float) -> int:
    """The widest at which nine in ten pairs at the threshold share a band: 8 for 0.8."""
    widths = range(HASHES, 0, -1)
    return next(w for w in widths if 1 - (1 - threshold**w) ** (HASHES // w) >= _FOUND_AT_THRESHOLD)


def join_by_minhash(
    sets: Sets, rows: int, signed: Iterable[tuple[Ints, Array]], threshold: float
) -> int:
    """`signed` has the rows that have words, with their signatures. Returns their count."""
    width, signatures = (
        band_width(threshold),
        long_array(rows * HASHES, np.uint16).reshape(-1, HASHES),
    )
    keys = long_array(HASHES // width * rows, np.uint64).reshape(-1, rows)
    listed, count = long_array(rows, np.int64), 0
    for nodes, some in signed:
        at = slice(count, count := count + len(nodes))
        signatures[nodes], listed[at], keys[:, at] = some, nodes, _keys(some, width)
    with in_memory() as connection:
        connection.execute("SET preserve_insertion_order = false")
        for band in keys if count else ():
            table = pa.table({"node": listed[:count], "key": band[:count]})
            connection.register("_band", pa.Table.from_batches(table.to_batches(_ROWS_AT_ONCE)))
            for batch in connection.sql(script("dedup_pairs")).to_arrow_reader(_PAIRS_AT_ONCE):
                nodes, others = (column.to_numpy() for column in batch.columns)
                apart = sets.firsts(nodes) != sets.firsts(others)
                nodes, others = nodes[apart], others[apart]
                alike = (signatures[nodes] == signatures[others]).mean(axis=1) >= threshold
                sets.join(nodes[alike], others[alike])
    return count


def _keys(signatures: Array, width: int) -> Array:
    """For each band, a hash of each row's values in it."""
    values = signatures.T[: HASHES // width * width].reshape(
        HASHES // width, width, len(signatures)
    )
    keys = np.zeros((len(values), len(signatures)), np.uint64)
    for at in range(width):
        keys = (scramble(keys) if at and not at % 4 else keys) ^ (
            values[:, at].astype(np.uint64) << np.uint64(at % 4 * 16)
        )
    return keys
