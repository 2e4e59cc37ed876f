"""A span of a recording, and the recording as bytes that are read only where they are needed."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol, TypeVar

from loaders.errors import RowError
from loaders.storage import paths
from loaders.storage.ranged import Get
from loaders.threads import REQUESTS_AT_ONCE, ordered_map

T = TypeVar("T")

_LEAST_OVERSHOOT, _MOST_OVERSHOOT = 0.15, 0.5  # An MP3's padding, and what Kaldi allows.


@dataclass(frozen=True)
class Span:
    """In seconds, from where a player starts the file."""

    start: float
    seconds: float | None
    """None is up to the end."""

    @property
    def end(self) -> float:
        return math.inf if self.seconds is None else self.start + self.seconds

    def check(self, length: float, slack: float = 0) -> None:
        """Refuse it if a file of this length lacks more of it than rounding explains."""
        allowed = min(max((self.seconds or 0) / 10, _LEAST_OVERSHOOT), _MOST_OVERSHOOT) + slack
        if self.start >= length or length + allowed < self.end < math.inf:
            end = "" if self.seconds is None else f" to {self.end:,.3f} s"
            raise RowError(
                f"its span, from {self.start:,.3f} s{end}, lies past the end of its file, at "
                f"{length:,.3f} s (if the files are cut already, build with --span none)"
            )


@dataclass(frozen=True)
class Recording:
    """An open file of sound or video."""

    size: int
    part: Get
    version: str = ""
    """Names these bytes, for what is remembered of them. Empty if nothing does."""
    descriptor: int | None = None
    """Of a file on a disk. `part` does not use its position."""
    ahead: int = 0
    """The fewest bytes that are worth a read."""

    @classmethod
    def of(cls, content: bytes) -> "Recording":
        return cls(len(content), lambda start, end: content[start:end])

    def whole(self) -> bytes:
        return self.part(0, self.size)


class Stored(Protocol):
    """A file that has not been opened yet."""

    @property
    def path(self) -> str: ...

    def opened(self) -> AbstractContextManager[Recording]:
        """One that is missing or has changed raises RowError."""


@dataclass(frozen=True, eq=False)
class Clip:
    """What a codec that `takes_clips` is given in place of bytes, if a row has a span."""

    source: bytes | Stored
    span: Span


def opened(source: bytes | Stored) -> AbstractContextManager[Recording]:
    return nullcontext(Recording.of(source)) if isinstance(source, bytes) else source.opened()


def source_and_span(content: bytes | Clip) -> tuple[bytes | Stored, Span | None]:
    return (content.source, content.span) if isinstance(content, Clip) else (bytes(content), None)


def for_each(contents: Sequence[bytes | Clip], use: Callable[[int], T]) -> list[T]:
    """`use` of each place, on threads if some are in a store, where a seek waits for a server."""
    sources = (each.source for each in contents if isinstance(each, Clip))
    is_remote = any(not isinstance(each, bytes) and paths.is_url(each.path) for each in sources)
    threads = REQUESTS_AT_ONCE if is_remote and len(contents) > 1 else 0
    return list(ordered_map(use, range(len(contents)), threads))
