"""Decode images to upright RGB."""

import io
import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

import numpy as np
import simplejpeg
from PIL import Image, ImageOps, UnidentifiedImageError

from loaders import settings, storage
from loaders.arrays.columns import Allocate, Array, Column, reused_bytes
from loaders.errors import RowError, reason, warn_once
from loaders.media import jpeg

Mode = Literal["pil", "tensor", "bytes"]

_ORIENTATION = 0x0112
ROTATIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow would also open EPS, which runs Ghostscript on the bytes.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")
_PLUGINS = ("Jpeg", "Png", "WebP", "Gif", "Bmp", "Tiff", "Ppm", "Jpeg2K", "Avif")


@dataclass(frozen=True)
class Images:
    """The decoder of image columns."""

    mode: Mode = "pil"
    size: tuple[int, int] | None = None
    """Height and width. Images are scaled to cover it and cropped about their centre."""
    allocate: Allocate = reused_bytes
    """Gives the bytes that a batch is decoded into."""

    def __post_init__(self) -> None:
        prepare_pillow()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.mode, self.size, self.allocate)

    @property
    def takes_views(self) -> bool:
        return self.mode == "tensor"

    @property
    def is_costly(self) -> bool:
        return self.mode != "bytes"

    def decode(self, values: list[Any], folder_of: Callable[[int], str]) -> Column:
        """A column of encoded images, `{bytes, path}` pairs, lists of either, and None.

        In tensor mode, images of one size come as one array: NCHW, channels-last in memory.
        """
        if values and type(values[0]) is memoryview:
            return self._decode_batch(values)
        if set(map(type, values)) != {bytes}:
            values = [content_of(value, folder_of, place) for place, value in enumerate(values)]
        if self.mode == "bytes":
            return values
        if self.mode == "tensor" and set(map(type, values)) == {bytes}:
            return self._decode_batch(values)
        return [self._decode_one(value) for value in values]

    def _decode_one(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._decode_one(item) for item in value]
        if not isinstance(value, bytes):
            return value
        shape = plain_jpeg_shape(value, settings.PIXELS.value)
        if self.mode == "pil":
            if shape and self.size in (None, shape[:2]):
                with suppress(ValueError):  # Four bytes a pixel is how Pillow holds RGB.
                    pixels = simplejpeg.decode_jpeg(value, "RGBX")
                    image = Image.new("RGB", (shape[1], shape[0]), None)
                    image.frombytes(pixels, "raw", "RGBX")
                    return image
            return decode_with_pillow(value, self.size)
        return self._pixels(value, shape, None).transpose(2, 0, 1)

    def _decode_batch(self, values: list[jpeg.Bytes]) -> Column:
        shapes = _plain_shapes(values, settings.PIXELS.value)
        shape = (*self.size, 3) if self.size else shapes[0] if len(set(shapes)) == 1 else None
        # Room is taken only for a known shape: one large image must not set it for all.
        batch = None if shape is None else self.allocate((len(values), *shape))
        rooms = [None] * len(values) if batch is None else batch
        images = list(map(self._pixels, values, shapes, rooms))
        found = {image.shape for image in images}
        if len(found) > 1:
            return [image.transpose(2, 0, 1) for image in images]
        if batch is None or found != {shape}:
            batch = np.stack(images, out=self.allocate((len(images), *images[0].shape)))
        return batch.transpose(0, 3, 1, 2)

    def _pixels(self, data: jpeg.Bytes, shape: tuple[int, ...] | None, into: Array | None) -> Array:
        """HWC pixels, written to `into` if they fit it. `shape` is a plain JPEG's, else None."""
        if shape is not None and self.size in (None, shape[:2]):
            fits = into is not None and into.shape == shape
            try:
                decoded: Array = simplejpeg.decode_jpeg(data, buffer=into if fits else None)
                return decoded
            except ValueError:
                pass  # Pillow tells harmless oddities from real damage.
        pixels = np.array(decode_with_pillow(data, self.size))
        if into is not None and into.shape == pixels.shape:
            into[...] = pixels
        return pixels


def prepare_pillow() -> None:
    """Load its formats, and raise its own limit, which would override the user's.

    That is process-wide, so it is done where a dataset is made or unpickled, and not on threads.
    """
    most = settings.PIXELS.value
    if Image.MAX_IMAGE_PIXELS is not None and most > 2 * Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = most
    for plugin in _PLUGINS:  # `Image.init` would load forty more.
        with suppress(ImportError):
            import_module(f"PIL.{plugin}ImagePlugin")


def content_of(value: Any, folder_of: Callable[[int], str], place: int) -> Any:
    """The value with each `{bytes, path}` pair in it replaced by its bytes."""
    if isinstance(value, list):
        return [content_of(item, folder_of, place) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("bytes") is not None or value.get("path") is None:
        return value.get("bytes")
    path = os.path.join(folder_of(place), value["path"])
    try:
        with storage.open_file(path) as file:
            return file.read()
    except FileNotFoundError:
        raise RowError(f"its file {path} is missing") from None


def _plain_shapes(values: list[jpeg.Bytes], most: int) -> list[tuple[int, int, int] | None]:
    """One encoder writes the same header again and again, and it need be read only once."""
    first = plain_jpeg_shape(values[0], most)
    header = first and jpeg.inspect(values[0])
    usual = bytes(values[0][: header.size]) if header else b""
    return [
        first if usual and bytes(data[: len(usual)]) == usual else plain_jpeg_shape(data, most)
        for data in values
    ]


def plain_jpeg_shape(data: jpeg.Bytes, most: int) -> tuple[int, int, int] | None:
    """The decoded shape of an upright colour or grey JPEG, which needs no Pillow."""
    header = jpeg.inspect(data)
    if header is None:
        return None
    height, width, tagged, *_ = header
    if height * width > most or (tagged and orientation(open_image(data)) in ROTATIONS):
        return None
    return height, width, 3


def open_image(data: jpeg.Bytes) -> Image.Image:
    """The image with only its header read, if it is within the limit on pixels."""
    try:
        image = Image.open(io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN])
    except Image.DecompressionBombError:
        raise settings.PIXELS.refusal("its image") from None
    except UnidentifiedImageError:
        raise RowError(f"its {len(data):,} bytes are no image in a known format") from None
    except Exception as error:  # Pillow's parsers raise all sorts on damaged bytes.
        raise RowError(f"its image is damaged ({reason(error)})") from error
    settings.PIXELS.check(image.width * image.height, f"its {image.width} x {image.height} image")
    return image


def orientation(image: Image.Image) -> int:
    """The EXIF orientation. An image with unreadable EXIF is taken as upright."""
    try:
        return int(image.getexif().get(_ORIENTATION, 1))
    except Exception:
        return 1


def decode_with_pillow(data: jpeg.Bytes, size: tuple[int, int] | None = None) -> Image.Image:
    """The plain path, for every format. Alpha is dropped; an animation gives its first frame."""
    image = open_image(data)
    try:
        if size and image.format in ("JPEG", "MPO"):
            height, width = size[::-1] if orientation(image) in (5, 6, 7, 8) else size
            scale = max(height / image.height, width / image.width)
            image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
        image.load()
        rotation = ROTATIONS.get(orientation(image))
        image = converted(image, "RGB")
    except Exception as error:
        raise RowError(f"its image is damaged ({reason(error)})") from error
    if rotation is not None:
        image = image.transpose(rotation)
    if size and image.size != size[::-1]:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR)
    return image


def converted(image: Image.Image, mode: str) -> Image.Image:
    """With 8 bits a channel."""
    if image.mode.startswith(("I", "F")):
        _warn_of_lost_values(image.mode, mode)
    if image.mode.startswith("I"):
        # `convert` would clip 16-bit grey to white instead of scaling it.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    # A new image, without the tags that would make a later `exif_transpose` rotate it again.
    image.info = {k: v for k, v in image.info.items() if k == "transparency" and mode == "RGBA"}
    return image.convert(mode)


def _warn_of_lost_values(stored: str, mode: str) -> None:
    kind = {"F": "floats", "I": "integers of up to 32 bits"}.get(stored, "16-bit integers")
    warn_once(
        f"An image of {kind} was converted to 8-bit {mode}, which ruins depth maps and masks. To "
        "keep their values, pass decoders={COLUMN: loaders.Image(mode=None)}."
    )
