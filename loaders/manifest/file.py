"""Open a manifest: its rows stay on disk, in a memory map."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from loaders import storage
from loaders.arrays.columns import Array, Columns, Ints, Places, copied
from loaders.arrays.gather import Gather
from loaders.errors import ShardcatError, reason
from loaders.manifest import header
from loaders.manifest.header import HIDDEN, LENGTH, OFFSET, ROW_MASK, SOURCE
from loaders.storage import paths, roots


@dataclass(frozen=True)
class Locations:
    """Where some samples are. `shards` are positions in the manifest's shard list."""

    ids: Ints
    shards: Ints
    rows: Ints
    offsets: Array
    lengths: Array

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, places: Places) -> "Locations":
        if isinstance(places, slice) and places == slice(None):
            return self
        arrays = self.ids, self.shards, self.rows, self.offsets, self.lengths
        return Locations(*(array[places] for array in arrays))


def shard_positions(shards: pa.Table) -> Ints:
    """For each shard id, its place in this list, or -1. The last entry is always -1."""
    ids = shards["shard_id"].to_numpy()
    positions = np.full(int(ids.max(initial=0)) + 2, -1, np.int64)
    positions[ids] = np.arange(len(ids))
    return positions


class Manifest:
    def __init__(
        self,
        path: str | os.PathLike[str],
        moved_roots: Mapping[str, str | os.PathLike[str]] | None = None,
    ) -> None:
        self.path = paths.absolute(path)
        self.moved_roots = {name: paths.absolute(to) for name, to in (moved_roots or {}).items()}
        if os.path.isdir(self.path):
            raise ShardcatError(
                f"{self.path} is a folder, not a manifest. Index it with `catalog build`, and "
                "write a manifest with `catalog query -o`. `catalog show` lists the datasets."
            )
        try:
            reader = pa.ipc.open_file(storage.map_file(self.path))
            self._check_version(reader.schema)
            count = reader.num_record_batches - 1
            self._trailer = reader.get_batch_with_custom_metadata(count).custom_metadata
            self.header = header.decode_header(self._trailer)
            self.batches = [reader.get_batch(index) for index in range(count)]
            for batch in self.batches:
                batch.validate()
            self.shards = header.decode_table(self._trailer, "shards")
        except FileNotFoundError:
            raise ShardcatError(
                f"There is no manifest at {self.path}. Write one with `catalog query -o`."
            ) from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self._unreadable(reason(error)) from error
        self.schema: pa.Schema = reader.schema
        self._gather = Gather(self.batches)
        if self._gather.rows != self.header.rows:
            raise self._unreadable(f"it has {self._gather.rows:,} of {self.header.rows:,} rows")
        self.fingerprint = self.header.fingerprint
        self._positions = shard_positions(self.shards)
        self._locators = [name for name in (OFFSET, LENGTH) if name in self.schema.names]

    def _check_version(self, schema: pa.Schema) -> None:
        version = (schema.metadata or {}).get(header.VERSION_KEY)
        if version is None:
            raise self._unreadable("it is some other Arrow file")
        if int(version) > header.VERSION:
            raise ShardcatError(
                f"{self.path} is a version {int(version)} manifest, and this shardcat reads up "
                f"to version {header.VERSION}. Upgrade shardcat."
            )

    def _unreadable(self, why: str) -> ShardcatError:
        return ShardcatError(
            f"{self.path} is not a whole manifest ({why}). Write one with `catalog query -o`."
        )

    def __len__(self) -> int:
        return self.header.rows

    @cached_property
    def carried(self) -> list[str]:
        """The query's columns besides `sample_id`."""
        return [name for name in self.schema.names[1:] if not name.startswith(HIDDEN)]

    @cached_property
    def files(self) -> pa.Table:
        return header.decode_table(self._trailer, "files")

    @cached_property
    def roots(self) -> dict[str, str]:
        """Where each root is now."""

        def witness(root: str) -> str | None:
            at = self.files["root"].index(root).as_py()
            return None if at < 0 else str(self.files["path"][at])

        return roots.locate(
            self.header.roots, os.path.dirname(self.path), witness, self.moved_roots
        )

    def table(self) -> pa.Table:
        """`sample_id` and the carried columns, over the map."""
        return pa.Table.from_batches(self.batches, self.schema).select(["sample_id", *self.carried])

    def take(self, positions: Ints, names: Iterable[str]) -> Columns:
        """Stored columns at these positions, which must be in range."""
        return {name: copied(c) for name, c in self._gather.take(positions, names).items()}

    def numbers(self, positions: Ints, name: str) -> Ints:
        """`take` for one null-free column of integers."""
        return np.asarray(self.take(positions, [name])[name], np.int64)

    def locate(self, positions: Ints) -> Locations:
        stored: Any = self.take(positions, ["sample_id", *self._locators])
        return self.locations(stored["sample_id"], stored.get(OFFSET), stored.get(LENGTH))

    def locations(self, ids: Ints, offsets: Array | None, lengths: Array | None) -> Locations:
        if offsets is None or lengths is None:
            offsets = lengths = ids  # No shard is read by offset, so these are never looked at.
        return Locations(ids, self.shards_of(ids), ids & ROW_MASK, offsets, lengths)

    def shards_of(self, ids: Ints) -> Ints:
        return self._positions.take(ids >> 32, mode="clip")

    def label_codes(self, name: str, positions: Ints) -> tuple[Ints, Array]:
        """`dataset`, `source` or `shard` for these positions, as indexes into an array of names."""
        if name == "source" and SOURCE in self.schema.names:
            return self.numbers(positions, SOURCE), self._source_names
        shards = self.shards_of(self.numbers(positions, "sample_id"))
        if name == "shard":
            return shards, self._shard_names
        return self.dataset_codes[shards], self._dataset_names

    @cached_property
    def dataset_codes(self) -> Ints:
        """For each listed shard, its dataset's place in the header."""
        codes = {name: code for code, name in enumerate(self._dataset_names)}
        return np.array([codes[name] for name in self.shards["dataset"].to_pylist()], np.int64)

    @cached_property
    def _dataset_names(self) -> Array:
        return np.array([dataset.name for dataset in self.header.datasets], object)

    @cached_property
    def _shard_names(self) -> Array:
        return np.array(self.shards["shard"].to_pylist(), object)

    @cached_property
    def _source_names(self) -> Array:
        return np.array(header.decode_table(self._trailer, "sources")["name"].to_pylist(), object)
