"""Read just enough of a JPEG's header to know whether the fast decoder can take it."""

from struct import Struct
from typing import NamedTuple, TypeAlias

Bytes: TypeAlias = bytes | memoryview

_SEGMENT = Struct(">HH").unpack_from
_FRAME = Struct(">BHHB").unpack_from
_FRAMES = (0xFFC0, 0xFFC1, 0xFFC2)  # Baseline, extended and progressive.
_PROGRESSIVE, _APP1, _SCAN, _RESTARTS = 0xFFC2, 0xFFE1, 0xFFDA, 0xFFDD


class Header(NamedTuple):
    height: int
    width: int
    tagged: bool
    """Whether there may be an orientation."""
    size: int
    """The bytes before the first scan. Images that share them are alike in all but pixels."""
    height_at: int
    """Where the height is written, if the rows are coded top down with no marks between. Else 0."""


def inspect(data: Bytes) -> Header | None:
    """None unless it is a JPEG in 8-bit colour or grey."""
    if data[:3] != b"\xff\xd8\xff":
        return None
    at, end, size, tagged = 2, len(data) - 10, None, False
    height_at, is_one_run = 0, True
    while at < end:
        marker, length = _SEGMENT(data, at)
        if marker == _SCAN:
            return size and Header(*size, tagged, at + 2, height_at * is_one_run)
        is_one_run &= marker not in (_PROGRESSIVE, _RESTARTS)
        if marker in _FRAMES:
            bits, height, width, channels = _FRAME(data, at + 4)
            size = (height, width) if bits == 8 and channels in (1, 3) and height * width else None
            height_at = at + 5
        elif marker == _APP1:
            tagged = True
        elif not 0xFFC0 <= marker < 0xFFFF:
            break
        at += length + 2
    return None
