"""Pictures at a size for the screen, with their boxes and masks."""

import base64
import io
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from loaders.arrays.columns import Array
from loaders.errors import RowError
from loaders.media.image.picture import opened
from loaders.media.image.stored_boxes import on_picture, parsed_boxes
from loaders.media.images import decode_with_pillow
from loaders.media.masks import Masks, words_of

THUMBNAIL, LARGE = 360, 1600
_LOSSLESS_SIDE = 128
_COLOURS = (
    *("#ff4d6d", "#22c55e", "#38bdf8", "#facc15", "#c084fc"),
    *("#fb923c", "#2dd4bf", "#f472b6", "#a3e635", "#818cf8"),
)
_TINTS = np.array([(*ImageColor.getrgb(colour), 120) for colour in _COLOURS], np.uint8)
_IGNORED = 255
"""In a mask of classes, by the custom of VOC and Cityscapes."""


@dataclass
class Box:
    corners: list[float]
    label: str
    colour: str


@dataclass
class Picture:
    name: str
    url: str
    width: int
    height: int
    """Of the original, upright. Boxes are in its pixels."""
    link: str = ""
    boxes: list[Box] = field(default_factory=list)
    overlays: list[str] = field(default_factory=list)


def picture_of(name: str, content: bytes | Array, side: int, link: str = "") -> Picture:
    """From a file's bytes, or from HWC pixels."""
    if isinstance(content, np.ndarray):
        image, (height, width) = Image.fromarray(content), content.shape[:2]
    else:
        image = decode_with_pillow(content, least=(side * 2 // 3,) * 2)
        height, width = opened(content, True).size
    image.thumbnail((side, side), Image.Resampling.BILINEAR)
    format = "PNG" if max(image.size) <= _LOSSLESS_SIDE and side == LARGE else "JPEG"
    return Picture(name, _url_of(image, format), width, height, link)


def pixels_in(value: Any) -> Array | None:
    """An array of bytes with three channels, first or last, as HWC."""
    if not isinstance(value, np.ndarray) or value.dtype != np.uint8 or value.ndim != 3:
        return None
    pixels = value if value.shape[2] == 3 else value.transpose(1, 2, 0)
    return pixels if pixels.shape[2] == 3 and min(pixels.shape[:2]) > 3 else None


def boxes_of(name: str, row: dict[str, Any], photo: bytes | Array) -> list[Box]:
    """Where `loaders.Boxes` takes them to lie."""
    value = row[name]
    if "xywh" in words_of(name):
        value = [[x, y, x + w, y + h] for x, y, w, h in np.reshape(value, (-1, 4)).tolist()]
    boxes, _ = on_picture(parsed_boxes(value), photo, [row.get("height"), row.get("width")], True)
    beside: Any = (row.get(name.removesuffix("boxes") + end) for end in ("class_names", "classes"))
    fitting = (each for each in beside if np.ndim(each) == 1 and len(each) == len(boxes))
    labels = next(fitting, [None] * len(boxes))
    return [
        Box(corners, "" if label is None else str(label), _COLOURS[at % len(_COLOURS)])
        for at, (corners, label) in enumerate(zip(boxes.round(1).tolist(), labels, strict=True))
    ]


def overlay_of(masks: bytes | list[bytes], photo: bytes, side: int) -> str:
    """One see-through picture: a colour for each mask of a list, or for each class of one mask."""
    height, width = opened(photo, True).size
    scale = min(side / max(height, width), 1)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    tinted = np.zeros((size[1], size[0], 4), np.uint8)
    for at, content in enumerate(masks if isinstance(masks, list) else [masks]):
        mask = Masks(as_tensors=False).mask(content, photo)
        if abs(mask.width * height / mask.height - width) > max(0.02 * width, 1):
            raise RowError(f"it is {mask.width} x {mask.height}, on a photo of {width} x {height}")
        values = np.atleast_3d(np.asarray(mask.resize(size, Image.Resampling.NEAREST)))
        classes = values[..., :3].astype(np.int64) @ np.array([1, 263, 65_539][: values.shape[2]])
        is_marked = classes != 0
        if isinstance(masks, list):
            tinted[is_marked] = _TINTS[at % len(_TINTS)]
            continue
        if (is_class := is_marked & (classes != _IGNORED)).any():  # Else 255 is the only class.
            is_marked = is_class
        tinted[is_marked] = _TINTS[classes[is_marked] % len(_TINTS)]
    return _url_of(Image.fromarray(tinted), "PNG")


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _url_of(image: Image.Image, format: str) -> str:
    image.save(file := io.BytesIO(), format, quality=85, compress_level=1)
    return data_url(f"image/{format.lower()}", file.getvalue())
