"""Leave what a build has decoded in the cache, so that the first epoch need not decode it again.

Only speed depends on it, so a cache that fails or is full is left alone.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import astuple, dataclass
from functools import lru_cache
from itertools import pairwise

import pyarrow as pa

from catalog.db.records import Dataset
from loaders import storage
from loaders.arrays.subset import coalesced
from loaders.errors import MachineError
from loaders.formats.base import Chunk, File
from loaders.read.files import Identity
from loaders.read.stage.copy import entry_key, name_of
from loaders.storage import Stamp
from loaders.storage.cache import Cache, Draft, NoRoomError

_LEAST_BYTES, _LEAST_FILE_BYTES = 16 << 20, 1 << 20  # Less is decoded again in no time.
_MOST_BYTES = 4 << 30  # Of a larger corpus, a run may well read only a small part.
_USUAL_GROWTH = 3
_HELD_BYTES = 1 << 20
_FAILURES = OSError, MachineError, NoRoomError, pa.ArrowException


@dataclass(frozen=True)
class Allowance:
    """What one build may leave."""

    build: str
    growth: float
    """The bytes of cache for each byte of a file."""
    roots: Mapping[str, str]
    options: str

    @classmethod
    def of(cls, build: str, dataset: Dataset, sizes: Sequence[int]) -> "Allowance | None":
        """None unless all the files are likely to fit into room that is free."""
        if sum(size for size in sizes if size >= _LEAST_FILE_BYTES) < _LEAST_BYTES:
            return None
        try:
            cache = _cache(build)
            # A reader cuts a piece of over a quarter of the limit, and so would not find it.
            room = min(_MOST_BYTES, cache.limit // 4, cache.limit - cache.usage()[1])
        except _FAILURES:
            return None
        roots = {name: root.path for name, root in dataset.roots.items()}
        found = cls(build, room / sum(sizes), roots, repr(dataset.settings.options))
        return found if found.growth >= _USUAL_GROWTH else None

    def leaver(self, file: File, stamp: Stamp, stack: ExitStack) -> "Leaver | None":
        """What it has not published goes when the stack is closed."""
        return Leaver(self, file, stamp, stack) if stamp.size >= _LEAST_FILE_BYTES else None


@lru_cache(maxsize=1)
def _cache(build: str) -> Cache:
    """One for a build in each process, since each lists the folder once."""
    return Cache()


class Leaver:
    """Writes an entry for each piece of a file, as it is scanned."""

    def __init__(self, allowance: Allowance, file: File, stamp: Stamp, stack: ExitStack) -> None:
        self._allowance, self._file, self._stack = allowance, file, stack
        self._stamp, self._room = stamp, allowance.growth * stamp.size
        self._new_draft: Callable[[int | None], Draft] | None = None
        self._drafts: list[Draft] = []
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = 0

    def add(self, chunk: Chunk) -> None:
        if self._room <= 0 or not chunk.rows:
            return
        if chunk.stored is None:
            return self._give_up()
        try:
            if len(self._drafts) < len(self._file.layout.pieces):
                self._start_piece()
            self._held.append(batch := chunk.stored())
            self._held_bytes += (size := batch.get_total_buffer_size())
            if (room := self._room - size) <= 0:
                return self._give_up()
            self._room = room
            if self._held_bytes > _HELD_BYTES:
                self._write()
        except _FAILURES:
            self._give_up()

    def publish(self, root: str, path: str, format: str, rows: int) -> None:
        """Once the scan has passed, and the layout is complete."""
        if not self._drafts:
            return
        allowance, layout = self._allowance, self._file.layout
        facts = astuple(self._stamp), format, layout.pieces, json.dumps(layout.extra)
        name = name_of(Identity((allowance.roots[root], path), *facts, allowance.options, rows))
        with suppress(*_FAILURES):
            self._end_piece()
            for draft, span in zip(self._drafts, pairwise([*layout.pieces, rows]), strict=True):
                draft.publish(entry_key([(name, *span, "")], None))

    def _start_piece(self) -> None:
        if self._new_draft is None:
            name = storage.digest(build := self._allowance.build, self._file.path)
            self._new_draft = self._stack.enter_context(_cache(build).drafts(name))
        else:
            self._end_piece()
        self._drafts.append(self._new_draft(0))

    def _end_piece(self) -> None:
        self._write()
        self._drafts[-1].finish()

    def _write(self) -> None:
        for batch in coalesced(self._held):
            self._drafts[-1].add(batch)
        self._held, self._held_bytes = [], 0

    def _give_up(self) -> None:
        self._room, self._drafts, self._held = 0, [], []
        self._stack.close()
