"""What makes a sample the same in any catalog: its shard's identity, and its row there."""

import json
from functools import cache
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from loaders import formats, storage
from loaders.arrays.columns import Array
from loaders.arrays.plain import among, numbers_in, texts_in
from loaders.errors import listed
from loaders.formats.loose.path_column import notes_in
from loaders.manifest.header import Inventory, shard_positions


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
    return list(map(ShardIdentity, *columns, _cuts(inventory)))


def are_used(shards: pa.Table) -> Array:
    """For each shard of a manifest, whether any of its rows is selected or referenced."""
    used: Array = numbers_in(shards["selected"]) + numbers_in(shards["referenced"]) > 0
    return used


def used_cuts(inventory: Inventory) -> list[tuple[str, str]]:
    """The datasets whose rows in a manifest were cut by options, each with its cut."""
    pairs = zip(texts_in(inventory.shards["dataset"]).tolist(), _cuts(inventory), strict=True)
    used = set(compress(pairs, are_used(inventory.shards).tolist()))
    return sorted((dataset, cut) for dataset, cut in used if cut)


def spelled_cuts(inventory: Inventory) -> str:
    return listed(f"{dataset!r}: {cut}" for dataset, cut in used_cuts(inventory))


def full_fingerprint(of_rows: str, inventory: Inventory) -> str:
    """A manifest's fingerprint, from the one in its header, which leaves out the cuts."""
    cuts = used_cuts(inventory)
    return storage.digest(of_rows, cuts) if cuts else of_rows


def _cuts(inventory: Inventory) -> list[str]:
    options = {dataset.name: dataset.options for dataset in inventory.datasets}

    @cache
    def cut(dataset: str, format_name: str) -> str:
        return formats.get(format_name).cut(options[dataset])

    shards, files = inventory.shards, inventory.files
    is_own, owners = (
        among(files["part"], [""]),
        shard_positions(shards)[numbers_in(files["shard_id"])],
    )
    names = np.empty(shards.num_rows, object)
    names[owners[is_own]] = texts_in(files["format"])[is_own]
    cuts = list(map(cut, texts_in(shards["dataset"]).tolist(), names.tolist()))
    for at in np.flatnonzero(is_own & among(files["format"], formats.WITH_COMPANIONS)).tolist():
        stamps = json.loads(files["extra"][at].as_py()).get("companions", ())
        cuts[owners[at]] += "".join(f"the index {storage.Stamp(*stamp).hash}" for stamp in stamps)
    for at, note in notes_in(files):
        if is_own[at]:
            cuts[owners[at]] += f"the files {note.digest}"
    return cuts
