"""A manifest's positions, listed stratum by stratum and, within each, piece by piece."""

import numpy as np

from loaders.arrays.columns import Array, Ints
from loaders.manifest.file import Manifest
from loaders.manifest.header import STRATUM
from loaders.manifest.pieces import Pieces
from loaders.order.indexes import Groups, Strata, cached_arrays
from loaders.order.shuffles.sorting import CountingSort, chunks


class PieceIndex:
    """It takes 4 bytes a row in the cache, or none if each stratum's rows are in shard order."""

    def __init__(self, manifest: Manifest, strata: Strata, groups: Groups) -> None:
        self._manifest, self._strata, self._groups = manifest, strata, groups
        self._pieces = pieces = Pieces(manifest)
        is_plain = groups.column is None and STRATUM not in manifest.schema.names
        if is_plain and manifest.header.in_shard_order and pieces.are_whole_shards:
            starts, owners = strata.runs()
            arrays = {"starts": starts, "strata": owners, "unmixed": np.array([1])}
        else:
            arrays = cached_arrays(manifest, ("pieces", groups.column, pieces.digest), self._build)
        self.starts: Ints = arrays["starts"]
        """The first slot of each piece's rows within a stratum."""
        self.strata: Ints = arrays["strata"]
        """For each of those, the first slot of the stratum."""
        self.is_unmixed = bool(arrays["unmixed"][0])
        """Strata come one after another in an epoch, so a stratum's slots are also its places."""
        self._members = arrays.get("member")

    def members(self, slots: Ints) -> Ints:
        if self._members is None:
            return self._strata.members(slots)
        return self._members[slots].astype(np.int64)

    def _build(self) -> dict[str, Array]:
        rows, strata = len(self._manifest), self._strata
        order = CountingSort(rows, self._keys)
        owners = order.keys // len(self._pieces)
        unmixed = not owners[-1] or all(
            np.array_equal(strata.members(slots), self._groups.members(slots))
            for slots in chunks(rows)
        )
        arrays = {"starts": order.starts, "strata": owners, "unmixed": np.array([int(unmixed)])}
        if not order.was_sorted:
            arrays["member"] = members = np.empty(rows, np.min_scalar_type(rows))
            for slots, targets in order.moves():
                members[targets] = strata.members(slots)
        return arrays

    def _keys(self, slots: Ints) -> Ints:
        positions = self._strata.members(slots)
        starts = self._strata.locate(positions[[0, -1]])[0]
        starts = starts[:1] if starts[0] == starts[-1] else self._strata.locate(positions)[0]
        return starts * len(self._pieces) + self._pieces.of(positions)
