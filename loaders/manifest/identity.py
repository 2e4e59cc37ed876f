"""What makes a sample the same in any catalog: its shard's identity, and its row there."""

import json
from functools import cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from loaders import formats, storage
from loaders.arrays.columns import Array
from loaders.errors import listed
from loaders.formats.loose.path_column import notes_in
from loaders.manifest.header import Inventory


class ShardIdentity(NamedTuple):
    dataset: str
    shard: str
    hash: str
    rows: int
    cut: str
    """How options such as --window, or an index, cut the file into rows. Empty for its own rows."""


def identities(inventory: Inventory) -> list[ShardIdentity]:
    """For each of the inventory's shards."""
    columns = (inventory.shards[name].to_pylist() for name in ("dataset", "shard", "hash", "rows"))
    return list(map(ShardIdentity, *columns, _cuts(inventory, inventory.shards)))


def are_used(shards: pa.Table) -> Array:
    """For each shard of a manifest, whether any of its rows is selected or referenced."""
    used: Array = shards["selected"].to_numpy() + shards["referenced"].to_numpy() > 0
    return used


def used_cuts(inventory: Inventory) -> list[tuple[str, str]]:
    """The datasets whose rows in a manifest were cut by options, each with its cut."""
    used = inventory.shards.filter(pa.array(are_used(inventory.shards)))
    pairs = set(zip(used["dataset"].to_pylist(), _cuts(inventory, used), strict=True))
    return sorted((dataset, cut) for dataset, cut in pairs if cut)


def spelled_cuts(inventory: Inventory) -> str:
    return listed(f"{dataset!r}: {cut}" for dataset, cut in used_cuts(inventory))


def full_fingerprint(of_rows: str, inventory: Inventory) -> str:
    """A manifest's fingerprint, from the one in its header, which leaves out the cuts."""
    cuts = used_cuts(inventory)
    return storage.digest(of_rows, cuts) if cuts else of_rows


def _cuts(inventory: Inventory, shards: pa.Table) -> list[str]:
    options = {dataset.name: dataset.options for dataset in inventory.datasets}

    @cache
    def cut(dataset: str, format_name: str) -> str:
        return formats.get(format_name).cut(options[dataset])

    own = inventory.files.select(["shard_id", "format", "extra"])
    own = own.filter(pc.equal(inventory.files["part"], ""))
    own = own.take(pc.index_in(shards["shard_id"], own["shard_id"]))
    names = own["format"].to_pylist()
    cuts = list(map(cut, shards["dataset"].to_pylist(), names))
    for at in (at for at, name in enumerate(names) if name in formats.WITH_COMPANIONS):
        stamps = json.loads(own["extra"][at].as_py()).get("companions", ())
        cuts[at] += "".join(f"the index {storage.Stamp(*stamp).hash}" for stamp in stamps)
    for at, note in notes_in(own):
        cuts[at] += f"the files {note.digest}"
    return cuts
