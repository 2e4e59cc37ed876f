"""One encoded picture: its size from its header, and then as few of its pixels as will do."""

import math

import numpy as np
import simplejpeg

from loaders import settings
from loaders.arrays.columns import Array
from loaders.errors import RowError
from loaders.media import jpeg, pillow
from loaders.media.image.options import Size
from loaders.media.pillow import UPRIGHT, turned_size
from loaders.media.sniff import DRAWN

_BLOCK = 16  # The tallest run of rows that a JPEG codes together.
_LEAST_WIDTH = 16  # Narrower, and the decoder could give the same width at another scale.
_LEFT_OVER = "extraneous bytes before marker 0xd9"
_SAME_SHAPE = 0.02


class _Turnable:
    size: Size
    """When it is upright."""
    turn = UPRIGHT
    """The EXIF orientation that makes it so."""
    is_drawn = False

    @property
    def is_turned(self) -> bool:
        return self.turn != UPRIGHT

    def is_shaped_like(self, size: Size) -> bool:
        height, width = self.size
        return abs(height * size[1] / size[0] - width) <= max(_SAME_SHAPE * width, 1)

    def turn_with(self, photo: "_Turnable") -> None:
        """Take the photo's orientation, if the shapes show that this lies on its stored pixels."""
        if self.is_turned or not photo.is_turned:
            return
        shapes = turned_size(photo.size, photo.turn), photo.size
        if not any(map(self.is_shaped_like, shapes)):
            return
        if shapes[0] == shapes[1] and not self.is_drawn:
            raise RowError(
                f"its photo has the EXIF orientation {photo.turn}, and it has none, so it may lie "
                "on the stored photo or on the upright one. In decoders=, give "
                "loaders.Image(exif=False) to the photo for the first, or to this for the second"
            )
        stored, upright = (abs(math.log(self.size[0] * w / (self.size[1] * h))) for h, w in shapes)
        if stored < upright:
            self.turn, self.size = photo.turn, turned_size(self.size, photo.turn)


class Picture(_Turnable):
    def __init__(self, content: bytes, exif: bool) -> None:
        self._content, self._header = content, jpeg.inspect(content)
        if self._header and not (exif and self._header.tagged):
            self.size, self.is_jpeg = self._header[:2], True
            return
        image = pillow.open_image(content)
        self.is_drawn = image.info.get("Comment") == DRAWN
        self.is_jpeg, is_tiff = image.format in ("JPEG", "MPO"), image.format == "TIFF"
        own = pillow.orientation(image, content) if exif or is_tiff else UPRIGHT
        # Pillow gives a TIFF's size when it is upright, and any other's as it is stored.
        stored = turned_size(image.size[::-1], own if is_tiff else UPRIGHT)
        self.turn = own if exif else UPRIGHT
        self.size = turned_size(stored, self.turn)

    def check(self, most_pixels: int) -> None:
        height, width = self.size
        if height * width > most_pixels:
            raise settings.PIXELS.refusal(f"its {width} x {height} image")

    def factor_for(self, most: float) -> int:
        """The largest power of two, up to `most`, by which decoding can shrink it."""
        most = min(most, min(self.size) / _LEAST_WIDTH) if self.is_jpeg else 1
        return 8 if most >= 8 else 4 if most >= 4 else 2 if most >= 2 else 1

    def pixels(self, mode: str | None, factor: int, bottom: int) -> Array:
        """Upright and HWC, `factor` times smaller. Rows from `bottom` down may be left out."""
        if self._header and mode == "RGB" and self.turn == UPRIGHT:
            try:
                return _top_of_jpeg(self._content, self._header, factor, bottom)
            except ValueError:
                pass  # Pillow tells harmless oddities from real damage.
        least = (self.size[0] // factor, self.size[1] // factor) if factor > 1 else None
        return pillow.as_array(pillow.decoded(self._content, mode, self.turn, least))


class Stored(_Turnable):
    """An array that stands for a picture, such as a depth map from `.npy`. It is HW or HWC."""

    def __init__(self, array: Array) -> None:
        if array.ndim not in (2, 3) or not array.size:
            raise RowError(f"its array has the shape {array.shape}, and no height and width")
        self._array, self.size = np.atleast_3d(array), (array.shape[0], array.shape[1])

    def check(self, most_pixels: int) -> None:
        """It is in memory already."""

    def factor_for(self, most: float) -> int:
        return 1

    def pixels(self, mode: str | None, factor: int, bottom: int) -> Array:
        if mode is not None:
            raise RowError("it is an array, which only Image(mode=None) takes")
        return pillow.turned_array(self._array, self.turn)


def opened(content: bytes | Array, exif: bool) -> Picture | Stored:
    return Stored(content) if isinstance(content, np.ndarray) else Picture(content, exif)


def _top_of_jpeg(content: bytes, header: jpeg.Header, factor: int, bottom: int) -> Array:
    """Told that the picture is shorter, the decoder stops there, and reports the data left over."""
    # A row's colour is interpolated with that of the rows below.
    height = min(-(-(bottom + 2 * factor) // _BLOCK) * _BLOCK, header.height)
    data: bytes | Array = content
    if header.height_at and height < header.height:
        data = np.frombuffer(content, np.uint8).copy()  # Unlike a bytearray, it frees the GIL.
        data.data[header.height_at : header.height_at + 2] = height.to_bytes(2)
    else:
        height = header.height
    rows, columns = -(-height // factor), -(-header.width // factor)
    pixels = np.empty((rows, columns, 3), np.uint8)
    least = (rows, columns) if factor > 1 else (0, 0)
    try:
        simplejpeg.decode_jpeg(data, min_height=least[0], min_width=least[1], buffer=pixels)
    except ValueError as error:
        # Only the first fault is reported, and this one comes after the last row.
        if data is content or _LEFT_OVER not in str(error):
            raise
    return pixels
