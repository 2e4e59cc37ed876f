"""Boxes as rows hold them: which columns they are, and where they lie on the upright picture."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from loaders.arrays.columns import Array, is_list, is_number
from loaders.errors import RowError, UsageError
from loaders.media.codec import Types
from loaders.media.image.options import Size
from loaders.media.image.picture import opened
from loaders.media.masks import words_of
from loaders.media.pillow import undoing

_NAME = re.compile(r"(.* )?(b|bnd|bounding)?box(es)?( xyxy| xywh)?")


def names_boxes(name: str) -> bool:
    return _NAME.fullmatch(" ".join(words_of(name))) is not None


def refuse_stray_boxes(undecoded: Types, moving_photos: Sequence[str]) -> None:
    """Stored boxes look right beside a crop, and mark other pixels."""
    for name, kind in undecoded.items() if moving_photos else ():
        if names_boxes(name) and is_list(kind):
            inner = kind.value_type
            if is_number(inner.value_type if is_list(inner) else inner):
                raise UsageError(
                    f"{name!r} would not follow the random crops and flips of "
                    f"{moving_photos[0]!r}. Leave it out of columns=, or in decoders= give it "
                    f"Boxes(like={moving_photos[0]!r}), or 'json' for the stored values."
                )


def parsed_boxes(value: Any) -> Array:
    """A list of boxes, one box or None, as (boxes, 4)."""
    try:
        boxes = np.array([] if value is None else value, np.float64)
    except (TypeError, ValueError):
        boxes = np.array(np.nan)
    is_shaped = boxes.shape in ((0,), (4,)) or boxes.shape[1:] == (4,)
    if not (is_shaped and np.isfinite(boxes).all()):
        raise RowError("it is not a list of boxes of four numbers each")
    boxes = boxes.reshape(-1, 4)
    if (is_backward := boxes[:, 2:] < boxes[:, :2]).any():
        raise RowError(
            f"the box {boxes[is_backward.any(axis=1)][0].tolist()} ends before it starts. Boxes "
            "takes x1, y1, x2, y2, and not a width and a height"
        )
    if boxes.max(initial=0) <= 1 and (boxes % 1).any():
        raise RowError("its boxes lie between 0 and 1. Boxes takes pixels, and not shares")
    return boxes


def on_picture(
    boxes: Array, content: bytes | Array, sides: Sequence[Any], exif: bool
) -> tuple[Array, Size]:
    """The boxes on the decoded picture, and its size. `sides` are the row's height and width."""
    photo = opened(content, exif)
    height, width = photo.size
    if height != width and np.array_equal(sides, (width, height)):
        # They were drawn on the picture as it lies the other way, if EXIF gives it one.
        turn = photo.turn if exif else undoing(opened(content, True).turn)
        if turn >= 5:
            flips = np.array([turn in (6, 7), turn in (7, 8)])
            boxes = mirrored(boxes[:, [1, 0, 3, 2]], np.array([width, height]), flips)
    return boxes, photo.size


def mirrored(boxes: Array, sides: Array, flips: Array) -> Array:
    """`sides` and `flips` are across and down, for all boxes or for each."""
    return np.where(np.tile(flips, 2), np.tile(sides, 2) - boxes[:, [2, 3, 0, 1]], boxes)
