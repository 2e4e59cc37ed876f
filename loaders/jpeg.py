"""Read just enough of a JPEG's header to know whether the fast decoder can take it."""

from struct import Struct

_SEGMENT = Struct(">HH").unpack_from
_FRAME = Struct(">BHHB").unpack_from
_FRAMES = (0xFFC0, 0xFFC1, 0xFFC2)  # Baseline, extended and progressive.
_APP1, _SCAN = 0xFFE1, 0xFFDA


def header_of(data: bytes) -> bytes:
    """The segments before the first scan. Images that share them are alike in all but pixels."""
    at = 2
    while at < len(data) - 4 and (segment := _SEGMENT(data, at))[0] != _SCAN:
        at += segment[1] + 2
    return data[: at + 2]


def inspect(data: bytes) -> tuple[int, int, bool] | None:
    """Height, width, and whether there may be an orientation. None unless 8-bit colour or grey."""
    if not data.startswith(b"\xff\xd8\xff"):
        return None
    at, end, size, tagged = 2, len(data) - 10, None, False
    while at < end:
        marker, length = _SEGMENT(data, at)
        if marker == _SCAN:
            return size and (*size, tagged)
        if marker in _FRAMES:
            bits, height, width, channels = _FRAME(data, at + 4)
            size = (height, width) if bits == 8 and channels in (1, 3) and height * width else None
        elif marker == _APP1:
            tagged = True
        elif not 0xFFC0 <= marker < 0xFFFF:
            break
        at += length + 2
    return None
