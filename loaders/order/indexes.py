"""Which positions belong together. A manifest has its strata written in it.

Finer ones, by group or by shard, take one pass over it, and are kept in the machine's cache.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa

from loaders import storage
from loaders.arrays.codes import Numbering, stable_order
from loaders.arrays.columns import Array, Ints, as_list, is_number
from loaders.errors import ShardcatError
from loaders.manifest.checksums import DamagedManifestError
from loaders.manifest.file import Manifest
from loaders.manifest.header import LABELS, MEMBER, RANK, SIZE, STRATUM
from loaders.storage.cache import Cache

_INDEX_VERSION = 1  # Raise it whenever an index, or the order that it was built from, changes.


class Strata(Protocol):
    """Positions listed stratum by stratum. A place in that list is a slot."""

    def locate(self, positions: Ints) -> tuple[Ints, Ints, Ints]:
        """The first slot of each position's stratum, its rank there, and the stratum's size.

        Starts and sizes may be one value for all.
        """

    def members(self, slots: Ints) -> Ints: ...

    def runs(self) -> tuple[Array, Array]:
        """The first slot of each shard's rows within a stratum, and that of the stratum."""


@dataclass(frozen=True)
class _AsWritten:
    manifest: Manifest

    def locate(self, positions: Ints) -> tuple[Ints, Ints, Ints]:
        if STRATUM not in self.manifest.schema.names:
            return np.array([0]), positions, np.array([len(self.manifest)])
        starts, ranks, sizes = (self.manifest.numbers(positions, n) for n in (STRATUM, RANK, SIZE))
        if np.count_nonzero(ranks >= sizes):  # A permutation would never end.
            raise DamagedManifestError.of(self.manifest.path, "its shuffle index is out of range")
        return starts, ranks, sizes

    def members(self, slots: Ints) -> Ints:
        return (
            self.manifest.numbers(slots, MEMBER) if MEMBER in self.manifest.schema.names else slots
        )

    def runs(self) -> tuple[Array, Array]:
        counts = self.manifest.shards["selected"].to_numpy()
        starts = (np.cumsum(counts) - counts)[counts > 0]
        return starts, np.zeros_like(starts)


@dataclass(frozen=True)
class _Derived:
    arrays: dict[str, Array]

    def locate(self, positions: Ints) -> tuple[Ints, Ints, Ints]:
        strata = self.arrays["stratum"][positions]
        starts, ends = self.arrays["bounds"][strata], self.arrays["bounds"][strata + 1]
        return starts, self.arrays["slot"][positions].astype(np.int64) - starts, ends - starts

    def members(self, slots: Ints) -> Ints:
        return self.arrays["member"][slots].astype(np.int64)

    def runs(self) -> tuple[Array, Array]:
        return self.arrays["run_starts"], self.arrays["run_strata"]


@dataclass(frozen=True)
class Groups:
    """Positions listed group by group. A group is one value of a column within one stage."""

    column: str | None
    listed: Array | None
    """None where one group holds every position."""
    sizes: Ints
    stages: Ints

    def members(self, places: Ints) -> Ints:
        return places if self.listed is None else self.listed[places].astype(np.int64)


def strata_index(manifest: Manifest, column: str | None, by_shard: bool = False) -> Strata:
    """The manifest's strata: split by the groups of `column`, with each shard's rows together."""
    in_place = manifest.header.in_shard_order and STRATUM not in manifest.schema.names
    if column is None and (in_place or not by_shard):
        return _AsWritten(manifest)

    def build() -> dict[str, Array]:
        keys = np.zeros(len(manifest), np.int64) if column is None else _groups(manifest, column)[0]
        if STRATUM in manifest.schema.names:
            keys = _numbered(keys << 32 | _whole(manifest, STRATUM))
        listed = member = _sorted(keys)
        bounds = np.append(0, np.cumsum(np.bincount(keys)))
        slot = np.empty_like(listed)
        slot[listed] = np.arange(len(listed), dtype=listed.dtype)
        arrays = {"stratum": keys.astype(listed.dtype), "slot": slot, "bounds": bounds}
        if by_shard:
            runs = keys << 32 | manifest.shards_of(_whole(manifest, "sample_id"))
            member = _sorted(runs)
            starts = np.flatnonzero(np.diff(runs[member], prepend=-1))
            arrays |= {"run_starts": starts, "run_strata": bounds[keys[member[starts]]]}
        return arrays | {"member": member}

    return _Derived(cached_arrays(manifest, ("strata", column, by_shard), build))


def group_index(manifest: Manifest, column: str | None) -> Groups:
    if column is None:
        return Groups(None, None, np.array([len(manifest)]), np.zeros(1, np.int64))
    _require(manifest, column, "GroupBy", LABELS)

    def build() -> dict[str, Array]:
        groups, stages = _groups(manifest, column)
        listed, sizes = _sorted(groups), np.bincount(groups)
        starts = np.cumsum(sizes) - sizes
        return {"listed": listed, "sizes": sizes, "stages": stages[listed[starts]]}

    return Groups(column, **cached_arrays(manifest, ("group lists", column), build))


def cached_arrays(
    manifest: Manifest, name: object, build: Callable[[], dict[str, Array]]
) -> dict[str, Array]:
    """Arrays that one process of this machine builds, and all of them map."""

    def as_batch() -> Iterator[pa.RecordBatch]:
        lists = {key: pa.LargeListArray.from_arrays([0, len(a)], a) for key, a in build().items()}
        manifest.stored.check_unchanged()  # Or another manifest's index would be kept.
        yield pa.record_batch(lists)

    key = storage.digest(_INDEX_VERSION, manifest.fingerprint, name)
    (batch,), _, _ = Cache().batches(key, as_batch)
    return {key: batch[key].values.to_numpy() for key in batch.schema.names}


def codes_of(manifest: Manifest, column: str, positions: Ints) -> Ints:
    """Numbers that are equal where a carried column's values are."""
    values = manifest.take(positions, [column])[column]
    if isinstance(values, np.ndarray) and values.ndim == 1:
        return np.unique(values, return_inverse=True)[1]
    return Numbering().add(pa.array(list(map(repr, as_list(values)))))


def lengths_of(manifest: Manifest, positions: Ints, column: str, rule: str) -> Ints:
    _require(manifest, column, rule)
    values = manifest.take(positions, [column])[column]
    if (
        not isinstance(values, np.ndarray)
        or not is_number(manifest.schema.field(column).type)
        or values.min() < 0
    ):
        raise ShardcatError(
            f"{rule} needs a count in every row of {column!r} in {manifest.path}. "
            f"Select only rows WHERE {column} >= 0."
        )
    return values.astype(np.int64)


def _require(manifest: Manifest, column: str, rule: str, also: tuple[str, ...] = ()) -> None:
    if column not in (*manifest.carried, *also):
        raise ShardcatError(
            f"{rule} plans from the manifest's column {column!r}, and {manifest.path} carries only "
            f"{', '.join(['sample_id', *manifest.carried, *also])}. "
            f"Add it to the query's SELECT list, or pass --carry {column} to `catalog select`."
        )


def _whole(manifest: Manifest, name: str) -> Ints:
    return np.concatenate([batch[name].to_numpy() for batch in manifest.batches()], dtype=np.int64)


def _all_codes(manifest: Manifest, column: str) -> Ints:
    numbering, parts, start = Numbering(), [], 0
    for batch in manifest.batches():
        if column in manifest.carried:
            parts.append(numbering.add(batch[column]))
        else:
            parts.append(manifest.label_codes(column, np.arange(start, start + batch.num_rows))[0])
        start += batch.num_rows
    return np.concatenate(parts)


def _groups(manifest: Manifest, column: str) -> tuple[Ints, Ints]:
    """Each position's group, numbered by first appearance, and its run of one stage."""
    stages = np.zeros(len(manifest), np.int64)
    if "stage" in manifest.carried:
        np.cumsum(np.diff(_all_codes(manifest, "stage")) != 0, out=stages[1:])
    return _numbered(stages << 32 | _all_codes(manifest, column)), stages


def _numbered(keys: Ints) -> Ints:
    numbers: Ints = pa.array(keys).dictionary_encode().indices.to_numpy().astype(np.int64)
    return numbers


def _sorted(keys: Ints) -> Array:
    """Positions in the order of their keys."""
    order = stable_order(keys)
    return order.astype(np.uint32) if len(keys) < 1 << 32 else order
