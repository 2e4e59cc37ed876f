"""Refuse rows whose files a loader would refuse, before a run depends on them."""

import shlex
from collections.abc import Collection

import numpy as np

from catalog.db.records import Dataset
from loaders import storage
from loaders.errors import ShardcatError, raise_if_machine
from loaders.manifest.header import Inventory
from loaders.read.files import FileTable
from loaders.threads import REQUESTS_AT_ONCE, ordered_map
from loaders.units import plural


def refuse_lost_files(
    inventory: Inventory, datasets: dict[str, Dataset], shards: Collection[int]
) -> None:
    """It costs a `stat` for each file of these shards, or a request if the file is remote."""
    places = {root.name: root.path for root in inventory.roots}
    files = FileTable(inventory.shards, inventory.files, inventory.datasets, places)
    used = np.isin(inventory.files["shard_id"].to_numpy(), list(shards))

    def problem(index: int) -> tuple[int, ShardcatError] | None:
        try:
            files.check_once(np.array([index]))
        except ShardcatError as error:
            raise_if_machine(error, files.entry(index).file.path)
            return index, error
        return None

    local, remote = np.flatnonzero(used & ~files.remote), np.flatnonzero(used & files.remote)
    try:
        files.check_now(local)
        lost = []
    except ShardcatError:
        lost = list(filter(None, map(problem, local.tolist())))
    lost += filter(None, ordered_map(problem, remote.tolist(), REQUESTS_AT_ONCE))
    if not lost:
        return
    index, error = lost[0]
    name = inventory.shards["dataset"][files.shard_of[index]].as_py()
    is_there = storage.exists(path := files.entry(index).file.path)
    remedy = f"build {shlex.quote(f'--name={name}')}{'' if is_there else ' --prune'}"
    if inventory.files["part"][index].as_py() in datasets[name].annotations:
        remedy = f"annotate {shlex.quote(name)}"
    state = "has changed since it was indexed" if is_there else "is missing"
    others = f", like {plural(len(lost) - 1, 'other file')}" if lost[1:] else ""
    raise ShardcatError(
        f"The manifest needs {path}, which {state}{others}. Restore it, or run `catalog {remedy}`."
    ) from error
