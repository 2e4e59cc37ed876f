"""One encoded picture: its size from its header, and then as few of its pixels as will do."""

import numpy as np
import simplejpeg
from PIL import Image

from loaders import settings
from loaders.arrays.columns import Array
from loaders.errors import RowError, reason
from loaders.media import jpeg
from loaders.media.images import ROTATIONS, converted, open_image, orientation

_BLOCK = 16  # The tallest run of rows that a JPEG codes together.
_LEAST_WIDTH = 16  # Narrower, and the decoder could give the same width at another scale.
_LEFT_OVER = "extraneous bytes before marker 0xd9"
_STRETCHED = {"L;2": 85, "L;4": 17}  # Pillow spreads these over 0 to 255.


class Picture:
    def __init__(self, content: bytes, exif: bool) -> None:
        self._content, self._header = content, jpeg.inspect(content)
        self._rotation: Image.Transpose | None = None
        self.has_palette = False
        if self._header and not (exif and self._header.tagged):
            height, width = self._header[:2]
            self.is_jpeg = True
        else:
            image = open_image(content)
            self.has_palette = image.mode == "P"
            turn = orientation(image) if exif else 1
            self._rotation, self.is_jpeg = ROTATIONS.get(turn), image.format in ("JPEG", "MPO")
            # Pillow turns a TIFF by itself, and its size says so already.
            width, height = image.size[:: -1 if 5 <= turn <= 8 and image.format != "TIFF" else 1]
        self.size = height, width
        """When it is upright."""

    @property
    def is_turned(self) -> bool:
        return self._rotation is not None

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
        if self._header and mode == "RGB" and self._rotation is None:
            try:
                return _top_of_jpeg(self._content, self._header, factor, bottom)
            except ValueError:
                pass  # Pillow tells harmless oddities from real damage.
        return self._with_pillow(mode, factor)

    def _with_pillow(self, mode: str | None, factor: int) -> Array:
        image = open_image(self._content)
        stored = _raw_mode(image) if mode is None else ""
        most = _pgm_limit(image) if mode is None else None
        if ";16" in stored and len(image.getbands()) > 1:
            raise RowError(
                "its image has several channels of 16 bits, of which Pillow would keep 8. "
                "Give decoders= a function that reads it, as with OpenCV"
            )
        try:
            if factor > 1:
                image.draft(None, (image.width // factor, image.height // factor))
            image.load()
            rotation = None if image.format == "TIFF" else self._rotation
            image = image if mode is None else converted(image, mode)
        except Exception as error:  # Pillow's parsers raise all sorts on damaged bytes.
            raise RowError(f"its image is damaged ({reason(error)})") from error
        pixels = np.array(image if rotation is None else image.transpose(rotation))
        if pixels.dtype == bool:
            pixels = np.minimum(pixels.view(np.uint8), 1)  # Pillow's true is 255.
        elif most:
            pixels = np.rint(pixels * (most / (255 if most < 256 else 65535))).astype(pixels.dtype)
        elif stored in _STRETCHED:
            pixels //= _STRETCHED[stored]
        return np.atleast_3d(pixels.astype(pixels.dtype.newbyteorder("="), copy=False))


class Stored:
    """An array that stands for a picture, such as a depth map from `.npy`. It is HW or HWC."""

    is_turned = has_palette = False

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
        return self._array


def opened(content: bytes | Array, exif: bool) -> Picture | Stored:
    return Stored(content) if isinstance(content, np.ndarray) else Picture(content, exif)


def _pgm_limit(image: Image.Image) -> int | None:
    """The largest value of a PGM or PPM, if Pillow will spread its values over a whole range."""
    name, *_, arguments = (getattr(image, "tile", None) or [("", None)])[0]
    return int(arguments[-1]) if name.startswith("ppm") and isinstance(arguments, tuple) else None


def _raw_mode(image: Image.Image) -> str:
    tile = getattr(image, "tile", None)
    arguments = tile[0][3] if tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _top_of_jpeg(content: bytes, header: jpeg.Header, factor: int, bottom: int) -> Array:
    """Told that the picture is shorter, the decoder stops there, and reports the data left over."""
    # A row's colour is interpolated with that of the rows below.
    height = min(-(-(bottom + 2 * factor) // _BLOCK) * _BLOCK, header.height)
    data: bytes | bytearray = content
    if header.height_at and height < header.height:
        data = bytearray(content)
        data[header.height_at : header.height_at + 2] = height.to_bytes(2)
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
