"""Pair each shard with the sidecar of the same stem."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from catalog.targets import Target
from loaders import formats
from loaders.errors import ShardcatError, listed
from loaders.formats.compression import split_name
from loaders.storage import paths as urls


def sidecar_files(target: Target) -> list[str]:
    return [path for path in target.files() if formats.by_name(path) not in (None, "images")]


def pair(
    name: str, target: Target, files: list[str], shards: Mapping[str, str]
) -> dict[str, str | ShardcatError]:
    """For each shard, given as {name: path}: its sidecar, or why it has none."""
    stems = {shard: split_name(path)[0] for shard, path in shards.items()}
    uses, own = Counter(stems.values()), set(shards.values())
    by_stem: dict[str, list[str]] = defaultdict(list)
    for path in files:
        stem = split_name(path)[0]
        while stem not in uses and "__" in stem:
            stem = stem.rpartition("__")[0]
        by_stem[stem] += [] if path in own else [path]
    pairs: dict[str, str | ShardcatError] = {}
    # `*.npy` and `*_choice.npy` say all that follows the stem.
    suffix = target.glob[1:] if re.fullmatch(r"\*[^*?\[/]+", target.glob) else None
    present = set(files) - own
    for shard, stem in stems.items():
        exact = os.path.join(target.base, os.path.dirname(shard), f"{stem}{suffix}")
        found = [exact] if suffix and exact in present else by_stem[stem]
        if uses[stem] > 1 or len(found) > 1:
            # Stems repeat across folders, so the folder has to agree as well.
            mirror = urls.resolve(target.folder, os.path.dirname(shard))
            agreeing = [path for path in found if os.path.dirname(path) == mirror]
            found = agreeing or (found if uses[stem] == 1 else [])
        if len(found) == 1:
            pairs[shard] = found[0]
        elif found:
            pairs[shard] = ShardcatError(
                f"{shards[shard]} has {len(found)} {name!r} sidecars: {listed(found)}. "
                "Give --sidecar a glob that matches one for each shard."
            )
        else:
            pairs[shard] = ShardcatError(
                f"{shards[shard]} has no {name!r} sidecar: nothing in {target} is named "
                f"{os.path.join(os.path.dirname(shard), stem)}.* or {stem}__*. Add it."
            )
    return pairs
