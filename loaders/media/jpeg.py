"""Read just enough of a JPEG's header to know whether the fast decoder can take it."""

from struct import Struct
from typing import NamedTuple, TypeAlias

Bytes: TypeAlias = bytes | memoryview

_SEGMENT = Struct(">HH").unpack_from
_FRAME = Struct(">BHHB").unpack_from
_FRAMES = (0xFFC0, 0xFFC1, 0xFFC2)  # Baseline, extended and progressive.
_APP1, _SCAN = 0xFFE1, 0xFFDA


class Header(NamedTuple):
    height: int
    width: int
    tagged: bool
    """Whether there may be an orientation."""
    size: int
    """The bytes before the first scan. Images that share them are alike in all but pixels."""


def inspect(data: Bytes) -> Header | None:
    """None unless it is a JPEG in 8-bit colour or grey."""
    if data[:3] != b"\xff\xd8\xff":
        return None
    at, end, size, tagged = 2, len(data) - 10, None, False
    while at < end:
        marker, length = _SEGMENT(data, at)
        if marker == _SCAN:
            return size and Header(*size, tagged, at + 2)
        if marker in _FRAMES:
            bits, height, width, channels = _FRAME(data, at + 4)
            size = (height, width) if bits == 8 and channels in (1, 3) and height * width else None
        elif marker == _APP1:
            tagged = True
        elif not 0xFFC0 <= marker < 0xFFFF:
            break
        at += length + 2
    return None
