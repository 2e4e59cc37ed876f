"""Small integers for values that arrive a batch at a time."""

from typing import Any

import numpy as np
import pyarrow as pa

from loaders.arrays.columns import Array, Ints


class Numbering:
    """Numbers distinct values from 0, in order of first appearance. Null is a value."""

    def __init__(self) -> None:
        self._codes: dict[Any, int] = {}

    def __len__(self) -> int:
        return len(self._codes)

    @property
    def values(self) -> list[Any]:
        return list(self._codes)

    def add(self, array: pa.Array) -> Ints:
        if pa.types.is_dictionary(array.type):
            encoded = array.indices.dictionary_encode("encode")
            values = array.dictionary.take(encoded.dictionary).to_pylist()
        elif pa.types.is_nested(array.type):
            return self.add(pa.array(map(str, array.to_pylist()), pa.large_string()))
        else:
            encoded = array.dictionary_encode("encode")
            values = encoded.dictionary.to_pylist()
        keys = (value if value == value else "NaN" for value in values)
        codes = [self._codes.setdefault(key, len(self._codes)) for key in keys]
        found: Ints = np.array(codes, np.int64)[encoded.indices.to_numpy()]
        return found


def stable_order(keys: Array) -> Ints:
    """A stable argsort of keys from 0. numpy sorts 16-bit ones by radix, several times as fast."""
    return np.argsort(keys.astype(np.uint16) if keys.max() < 1 << 16 else keys, kind="stable")


def ranks_among_equals(codes: Array) -> Ints:
    """For each entry, how many equal ones come before it."""
    if not len(codes):
        return np.zeros(0, np.int64)
    order = stable_order(codes - codes.min())
    ordered, places = codes[order], np.arange(len(codes))
    run_starts = np.where(np.append(True, ordered[1:] != ordered[:-1]), places, 0)
    ranks = np.empty(len(codes), np.int64)
    ranks[order] = places - np.maximum.accumulate(run_starts)
    return ranks
