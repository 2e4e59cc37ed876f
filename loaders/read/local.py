"""The source of records that lie in files on this machine's disks."""

import threading

import numpy as np

from loaders import storage
from loaders.arrays.address import Maps
from loaders.arrays.columns import Array, Columns, Ints, as_list
from loaders.errors import ShardcatError
from loaders.manifest.file import Locations
from loaders.read.recheck import Recheck
from loaders.read.source import Context, Request

_FEWEST_TOGETHER = 8  # For fewer records, numpy's fixed costs outweigh a loop's.


class MappedRecords:
    """Records that lie in their shards at an offset that the manifest gives.

    The first files to be used are mapped. Any beyond the bound are read with `pread`.
    """

    @staticmethod
    def serves(request: Request) -> bool:
        return not request.remote

    def __init__(self, context: Context, request: Request) -> None:
        context.sources += 1
        self._context, self._request = context, request
        self._watch = Recheck(context)
        self._lock = threading.Lock()
        self._maps = Maps()

    def fetch(self, files: Ints, at: Locations) -> Columns:
        table, request = self._context.files, self._request
        starts, ends = table.spans(files, at)
        is_mapped = self._map(files)
        ranges = self._maps.ranges(files, starts * is_mapped, ends * is_mapped)
        together = len(at) >= _FEWEST_TOGETHER and is_mapped.all()
        if together and request.format.parse_mapped and request.fields is not None:
            first = table.entry(int(files[0])).file
            columns = request.format.parse_mapped(ranges, request.fields, first, request.views)
            if columns is not None:
                return columns
        records = as_list(ranges)
        for place in np.flatnonzero(~is_mapped).tolist():
            entry, length = table.entry(int(files[place])), int(at.lengths[place])
            with entry.reading():
                records[place] = storage.read_range(entry.file.path, int(starts[place]), length)
            if len(records[place]) != length:
                raise _shrank(entry.file.path)
        return request.parsed(records, table.each_file(files))

    def _map(self, files: Ints) -> Array:
        """Map as many of these files as there is room for, and say which are mapped."""
        with self._lock:
            self._watch.check(files)
            is_mapped, room = self._maps.has(files), self._context.maps_each - len(self._maps)
            if room <= 0 or is_mapped.all():
                return is_mapped
            for index in np.unique(files[~is_mapped])[:room].tolist():
                entry = self._context.files.entry(index)
                with entry.reading():
                    content = storage.map_file(entry.file.path)
                if content.size != entry.stamp.size:
                    raise _shrank(entry.file.path)
                self._maps.put(index, content)
            return self._maps.has(files)


def _shrank(path: str) -> ShardcatError:
    return ShardcatError(f"{path} changed while it was read. Run `catalog build` again.")
