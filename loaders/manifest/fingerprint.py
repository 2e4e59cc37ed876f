"""A hash of what a manifest means: which samples in which order, and the columns they carry.

It does not depend on ids, roots, times, or how the rows were cut into record batches.
"""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from loaders.arrays.columns import Array, Ints, is_bytes, is_list, is_number, is_text
from loaders.manifest.header import ROW_MASK


class Fingerprint:
    def __init__(self, shards: pa.Table) -> None:
        names = (shards[name].to_pylist() for name in ("dataset", "shard", "hash"))
        identities = ("\0".join(identity).encode() for identity in zip(*names, strict=True))
        self._keys = np.array(list(map(xxhash.xxh3_64_intdigest, identities)), np.uint64)
        self._streams: dict[tuple[str, ...], xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)

    def add_samples(self, name: str, ids: Ints, shards: Ints) -> None:
        self._feed((name, "samples"), self._keys[shards] + (ids & ROW_MASK).astype(np.uint64))

    def add_values(self, path: tuple[str, ...], array: pa.Array) -> None:
        if pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        self._feed((*path, "nulls"), array.is_null().to_numpy(zero_copy_only=False))
        array = array.drop_null()
        if not len(array):
            return
        if is_number(array.type):
            self._feed(path, array.to_numpy())
        elif is_text(array.type) or is_bytes(array.type):
            _, offsets, data = (array := array.cast(pa.large_binary())).buffers()
            bounds = np.frombuffer(offsets, np.int64)[array.offset :][: len(array) + 1]
            self._feed((*path, "lengths"), np.diff(bounds))
            self._streams[path].update(data[bounds[0] : bounds[-1]])
        elif is_list(array.type):
            self._feed((*path, "lengths"), pc.list_value_length(array).to_numpy().astype(np.int64))
            self.add_values((*path, "items"), array.flatten())
        elif pa.types.is_struct(array.type):
            for field, child in zip(array.type, array.flatten(), strict=True):
                self.add_values((*path, "fields", field.name), child)
        elif pa.types.is_timestamp(array.type):
            self._feed(path, array.view(pa.int64()).to_numpy())
        else:
            self.add_values((*path, "text"), _spelled(array))

    def _feed(self, path: tuple[str, ...], values: Array) -> None:
        if len(values):
            self._streams[path].update(np.ascontiguousarray(values).data)

    def hexdigest(self) -> str:
        digests = sorted((path, stream.hexdigest()) for path, stream in self._streams.items())
        return xxhash.xxh3_128_hexdigest(ascii(digests).encode())


def _spelled(array: pa.Array) -> pa.Array:
    try:
        return array.cast(pa.large_string())
    except pa.ArrowNotImplementedError:
        return pa.array(map(str, array.to_pylist()), pa.large_string())
