"""The codec of `images=` and `image_size=`, which decodes photos to upright RGB."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import simplejpeg
from PIL import Image, ImageOps

from loaders import settings, storage
from loaders.arrays.columns import Allocate, Array, Column
from loaders.errors import RowError
from loaders.media import jpeg
from loaders.media.codec import Codec, Job
from loaders.media.image.options import Size
from loaders.media.pillow import (
    UPRIGHT,
    NoRangeError,
    as_array,
    decoded,
    open_image,
    orientation,
)

Mode = Literal["pil", "tensor", "bytes"]


@dataclass(frozen=True)
class Photos(Codec):
    """It gives PIL images, or CHW arrays. Those of one size are one array, channels-last."""

    as_tensors: bool
    size: Size | None = None
    """Images are scaled to cover it and cropped about their centre."""
    skips_other_values = True

    @property
    def takes_views(self) -> bool:
        return self.as_tensors

    @property
    def is_upright_photo(self) -> bool:
        return True

    def decode(self, job: Job) -> Column:
        if self.as_tensors:
            return self._arrays(job.contents, job.allocate)
        return list(map(self._image, job.contents))

    def _image(self, content: bytes) -> Image.Image:
        shape = plain_jpeg_shape(content, settings.PIXELS.value)
        if shape and self.size in (None, shape[:2]):
            with suppress(ValueError):  # Four bytes a pixel is how Pillow holds RGB.
                pixels = simplejpeg.decode_jpeg(content, "RGBX")
                image = Image.new("RGB", (shape[1], shape[0]), None)
                image.frombytes(pixels, "raw", "RGBX")
                return image
        return _fitted(content, self.size)

    def _arrays(self, contents: list[jpeg.Bytes], allocate: Allocate) -> Column:
        shapes = _plain_shapes(contents, settings.PIXELS.value)
        shape = (*self.size, 3) if self.size else shapes[0] if len(set(shapes)) == 1 else None
        # Room is taken only for a known shape: one large image must not set it for all.
        batch = None if shape is None else allocate((len(contents), *shape))
        rooms = [None] * len(contents) if batch is None else batch
        images = list(map(self._pixels, contents, shapes, rooms))
        found = {image.shape for image in images}
        if len(found) > 1:
            return [image.transpose(2, 0, 1) for image in images]
        if batch is None or found != {shape}:
            batch = np.stack(images, out=allocate((len(images), *images[0].shape)))
        return batch.transpose(0, 3, 1, 2)

    def _pixels(self, data: jpeg.Bytes, shape: tuple[int, ...] | None, into: Array | None) -> Array:
        """HWC pixels, written to `into` if they fit it. `shape` is a plain JPEG's, else None."""
        if shape is not None and self.size in (None, shape[:2]):
            fits = into is not None and into.shape == shape
            try:
                fast: Array = simplejpeg.decode_jpeg(data, buffer=into if fits else None)
                return fast
            except ValueError:
                pass  # Pillow tells harmless oddities from real damage.
        pixels = np.array(_fitted(data, self.size))
        if into is not None and into.shape == pixels.shape:
            into[...] = pixels
        return pixels


@dataclass(frozen=True)
class Checked(Codec):
    """Decodes each image and gives back its bytes, so that memory holds one image, not a batch."""

    skips_other_values = True

    def decode(self, job: Job) -> Column:
        for content in job.contents:
            pixels_of(content)
        return job.contents


def pixels_of(content: bytes) -> Array:
    """One whole image as CHW. As in `decode_with_pillow`, its values may have any range."""
    shape = plain_jpeg_shape(content, settings.PIXELS.value)
    try:
        pixels = Photos(True)._pixels(content, shape, None)
    except NoRangeError:
        pixels = np.array(_spread(content))
    return pixels.transpose(2, 0, 1)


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
    if height * width > most or (tagged and orientation(open_image(data), data) != UPRIGHT):
        return None
    return height, width, 3


def decode_with_pillow(data: jpeg.Bytes, least: Size | None = None) -> Image.Image:
    """The plain path, to check or show an image. Unlike training, it takes values of any range."""
    try:
        return decoded(data, "RGB", least=least)
    except NoRangeError:
        return _spread(data)


def _fitted(data: jpeg.Bytes, size: Size | None) -> Image.Image:
    image = decoded(data, "RGB", least=size)
    if size and image.size != size[::-1]:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR)
    return image


def _spread(data: jpeg.Bytes) -> Image.Image:
    """Its least value as black, and its greatest as white."""
    values = np.nan_to_num(as_array(decoded(data, None))[..., 0].astype(float), posinf=0, neginf=0)
    levels = (values - values.min()) * (255 / (np.ptp(values) or 1))
    return Image.fromarray(levels.astype(np.uint8)).convert("RGB")
