"""Notice that a mapped file is overwritten in place, which changes what its map shows."""

import os

import pyarrow as pa

from loaders.storage.files import map_file
from loaders.storage.paths import is_url


class WatchedMap:
    """Renaming, replacing or deleting the file leaves the map as it is, and counts as no change."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._accepted: os.stat_result | None = None
        self.content: pa.Buffer
        if is_url(path):
            self.content = map_file(path)  # Of a private copy.
            return
        with open(path, "rb") as file:
            self._accepted = os.fstat(file.fileno())
            self.content = map_file(f"/dev/fd/{file.fileno()}")

    def change(self) -> os.stat_result | None:
        """The file's status, if it may have been written since it was mapped or last accepted."""
        if (before := self._accepted) is None:
            return None
        try:
            now = os.stat(self._path)
        except OSError:
            return None
        # Unlike the modification time, no tool can set this one back.
        if (now.st_ctime_ns, now.st_size) == (before.st_ctime_ns, before.st_size):
            return None
        return now if os.path.samestat(now, before) else None

    def accept(self, status: os.stat_result) -> None:
        self._accepted = status
