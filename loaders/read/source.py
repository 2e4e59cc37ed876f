"""The seam for sources. A source fetches rows from files that are reached in one way."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import Any, Protocol

from loaders.arrays.columns import Found, Ints
from loaders.formats.base import File, Format, transposed
from loaders.manifest.file import Locations
from loaders.read.file_table import FileTable
from loaders.storage.cache import Cache


def _allowed_maps() -> int:
    try:
        return int(Path("/proc/sys/vm/max_map_count").read_text())
    except (OSError, ValueError):
        return 65_530  # Linux's default.


MOST_MAPS = _allowed_maps() // 5  # The rest is for other datasets, and for torch.


@dataclass
class Context:
    """What the sources of one reader share."""

    files: FileTable
    locality: tuple[int, int]
    cache: Cache = field(default_factory=Cache)
    sources: int = 0
    cache_hits: int = 0
    cache_misses: int = 0

    @property
    def maps_each(self) -> int:
        return max(64, MOST_MAPS // max(self.sources, 1))


@dataclass(frozen=True)
class Request:
    """What is wanted of some files that are alike."""

    format: Format
    cached: bool
    remote: bool
    fields: frozenset[str] | None
    """None is all that each file proves to have."""
    whole: bool = True
    """The files have no other fields."""
    views: frozenset[str] = frozenset()
    """The fields whose bytes may come as views of a map."""

    def parsed(self, records: Sequence[bytes], files: Iterable[File]) -> dict[str, Any]:
        """The fields of records, each of which is from the file at its place."""
        assert self.format.parse is not None
        rows = list(map(self.format.parse, records, repeat(self.fields), files))
        return transposed(rows, self.fields)


class Source(Protocol):
    def fetch(self, files: Ints, at: Locations) -> Mapping[str, Found]:
        """The requested fields that any of these rows has. `files` index the FileTable."""


class SourceType(Protocol):
    def serves(self, request: Request) -> bool: ...

    def __call__(self, context: Context, request: Request) -> Source: ...
