"""Look again at files in use, so that one rewritten under its map is refused.

A batch may touch as many files as it has rows, so a file that is as expected costs one `stat`.
Any other is left to `ShardFile.check`, which decides and explains.
"""

import os
import re
import time
from itertools import chain

import numpy as np
import pyarrow.compute as pc

from loaders.arrays.columns import Array, Ints
from loaders.arrays.plain import among, numbers_in
from loaders.errors import ShardcatError
from loaders.read.source import Context
from loaders.storage.scattered import Seen

RECHECK_SECONDS = 1.0

_ODD_PATH = r"(^|/)\.{0,2}(/|$)"  # One that is not simply appended to its root.


class Recheck:
    def __init__(self, context: Context) -> None:
        self._context, self._table = context, context.files.table
        count = self._table.num_rows
        self._fresh, self._expires = np.zeros(count, bool), 0.0
        self._paths, self._has_path = np.empty(count, object), np.zeros(count, bool)
        self._sizes = numbers_in(self._table["size"])
        self._times = numbers_in(self._table["mtime_ns"])
        """When each file was indexed, or the later time at which its hash was found to match."""

    def check(self, files: Ints) -> None:
        """Refuse any of these that has changed, unless it was looked at in the last second."""
        if time.monotonic() > self._expires:
            self._fresh[:] = False
            self._expires = time.monotonic() + RECHECK_SECONDS
        fresh = self._fresh[files]
        if not fresh.all():
            self.check_now(np.unique(files[~fresh]))

    def check_now(self, files: Ints) -> None:
        is_slow = self._context.files.remote[files] | self._context.files.has_companions[files]
        local = files[~is_slow]
        doubtful = local[self._differ(local, list(map(_look, self.paths(local))))]
        for index in (*files[is_slow].tolist(), *doubtful.tolist()):
            self._check_fully(index)
        self._fresh[files] = True

    def check_seen(self, files: Ints, seen: list[Seen]) -> None:
        """Refuse any of these files that was another when it was read."""
        self.check(files[self._context.files.has_companions[files]])
        places = np.flatnonzero(self._differ(files, seen)).tolist()
        for index, then in dict.fromkeys((int(files[place]), seen[place]) for place in places):
            if self._check_fully(index) != then:
                raise changed_while_read(self._context.files.entry(index).file.path)

    def paths(self, files: Ints) -> list[str]:
        """Where these files are."""
        while not (known := self._has_path[files]).all():
            self._find_paths(int(files[known.argmin()]))
        found: list[str] = self._paths[files].tolist()
        return found

    def _find_paths(self, index: int) -> None:
        """The path of this file, and from it those of the others under its root."""
        path, names = self._context.files.entry(index).file.path, self._table["path"]
        if not re.search(_ODD_PATH, names[index].as_py()):
            odd = numbers_in(pc.match_substring_regex(names, _ODD_PATH))
            roots = self._table["root"]
            others = np.flatnonzero(among(roots, [roots[index].as_py()]) & ~odd)
            folder = path.removesuffix(names[index].as_py())
            self._paths[others] = folder + np.array(names.to_pylist(), object)[others]
            self._has_path[others] = True
        self._paths[index], self._has_path[index] = path, True

    def _differ(self, files: Ints, seen: list[Seen]) -> Array:
        found = np.fromiter(chain.from_iterable(seen), np.int64, 2 * len(seen))
        differ: Array = (found[::2] != self._sizes[files]) | (found[1::2] != self._times[files])
        return differ

    def _check_fully(self, index: int) -> Seen:
        now = self._context.files.entry(index).check(self._context.cache)
        self._times[index] = now.mtime_ns
        return now.size, now.mtime_ns


def changed_while_read(path: str) -> ShardcatError:
    return ShardcatError(f"{path} changed while it was read. Run `catalog build` again.")


def _look(path: str) -> Seen:
    try:
        status = os.stat(path)
    except OSError:
        return -1, -1
    return status.st_size, status.st_mtime_ns
