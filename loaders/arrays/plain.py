"""Null-free Arrow columns as numpy, for opening a manifest.

pyarrow's own `to_numpy`, `array` and `scalar` import pandas wherever it is installed. That takes
longer than all the rest of a loader's start.
"""

from collections.abc import Container

import numpy as np
import pyarrow as pa

from loaders.arrays.columns import Array


def numbers_in(column: pa.ChunkedArray | pa.Array) -> Array:
    if column.type == pa.bool_():
        return numbers_in(column.cast(pa.uint8())).view(bool)
    return np.array(np.from_dlpack(_whole(column)))


def texts_in(column: pa.ChunkedArray) -> Array:
    """For a column with few distinct values, as `among` is."""
    values, codes = _coded(column)
    return np.array(values, object).take(codes)


def among(column: pa.ChunkedArray, texts: Container[str]) -> Array:
    values, codes = _coded(column)
    return np.array([value in texts for value in values], bool).take(codes)


def _coded(column: pa.ChunkedArray) -> tuple[list[str], Array]:
    coded = _whole(column).dictionary_encode()
    return coded.dictionary.to_pylist(), numbers_in(coded.indices)


def _whole(column: pa.ChunkedArray | pa.Array) -> pa.Array:
    if isinstance(column, pa.Array):
        return column
    return pa.concat_arrays(column.chunks or [pa.nulls(0, column.type)])


def import_pandas_now() -> None:
    """Or pyarrow will, on a worker thread or in each worker, and that sets warning filters."""
    pa.array([0])
