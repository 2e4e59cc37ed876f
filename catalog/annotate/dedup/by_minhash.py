"""Join the texts whose signatures agree in a band, and in enough of all their hashes."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from catalog.annotate.dedup.sets import Sets
from catalog.annotate.text.ngrams import HASHES
from catalog.db.connection import in_memory
from catalog.db.sqltext import script
from loaders.arrays.columns import Array, Ints
from loaders.order.permutation import scramble
from loaders.storage.spill import long_array

_FOUND_AT_THRESHOLD = 0.9
_PAIRS_AT_ONCE = 1 << 16
_ROWS_AT_ONCE = 1 << 17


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
