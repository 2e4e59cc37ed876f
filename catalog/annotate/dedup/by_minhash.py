"""Join the texts whose signatures agree in a band, and in enough of all their hashes."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from catalog.annotate.dedup.sets import Sets
from catalog.annotate.text.ngrams import HASHES
from catalog.db.connection import in_memory, registered
from catalog.db.sqltext import script
from loaders.arrays.columns import Array, Ints
from loaders.order.permutation import scramble
from loaders.storage.spill import long_array

_FOUND_AT_THRESHOLD = 0.9
_PAIRS_AT_ONCE = 1 << 16


def band_width(threshold: float) -> int:
    """The widest at which nine in ten pairs at the threshold share a band: 8 for 0.8."""
    widths = range(HASHES, 0, -1)
    return next(w for w in widths if 1 - (1 - threshold**w) ** (HASHES // w) >= _FOUND_AT_THRESHOLD)


def join_by_minhash(
    sets: Sets, rows: int, signed: Iterable[tuple[Ints, Array]], threshold: float
) -> None:
    """`signed` has the rows that have words, with their signatures."""
    width, signatures = (
        band_width(threshold),
        long_array(rows * HASHES, np.uint16).reshape(-1, HASHES),
    )
    bands = [f"band{at}" for at in range(HASHES // width)]
    schema = pa.schema({"node": pa.int64()} | dict.fromkeys(bands, pa.uint64()))

    def keyed() -> Iterator[pa.RecordBatch]:
        for nodes, some in signed:
            signatures[nodes] = some
            yield pa.record_batch([nodes, *_keys(some, width)], schema=schema)

    with in_memory() as connection:
        connection.execute("SET preserve_insertion_order = false")
        with registered(connection, "_keyed", pa.RecordBatchReader.from_batches(schema, keyed())):
            connection.execute("CREATE TEMP TABLE _bands AS FROM _keyed")
        for band in bands:
            pairs = connection.sql(script("dedup_pairs", band=band))
            for batch in pairs.to_arrow_reader(_PAIRS_AT_ONCE):
                nodes, others = (column.to_numpy() for column in batch.columns)
                apart = sets.firsts(nodes) != sets.firsts(others)
                nodes, others = nodes[apart], others[apart]
                alike = (signatures[nodes] == signatures[others]).mean(axis=1) >= threshold
                sets.join(nodes[alike], others[alike])


def _keys(signatures: Array, width: int) -> Array:
    """For each band, a hash of each row's values in it."""
    values = signatures.T[: HASHES // width * width].reshape(HASHES // width, width, -1)
    keys = np.zeros((len(values), len(signatures)), np.uint64)
    for at in range(width):
        keys = (scramble(keys) if at and not at % 4 else keys) ^ (
            values[:, at].astype(np.uint64) << np.uint64(at % 4 * 16)
        )
    return keys
