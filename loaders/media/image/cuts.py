"""Which part of each picture a view shows, in torchvision's geometry. No pixel is touched here."""

from typing import NamedTuple

import numpy as np

from loaders.arrays.columns import Array, Ints
from loaders.media.image.options import Image, Size

_TRIES = 10
DRAWS = 3 + 2 * _TRIES
"""For each view: its flip, its place down and across, and the area and ratio of each try."""


class Cut(NamedTuple):
    """Take a box of the upright picture, resize it, take a window of that, and maybe flip it."""

    top: int
    left: int
    height: int
    width: int
    resized_height: int
    resized_width: int
    window_top: int
    window_left: int
    window_height: int
    window_width: int
    flip: int

    @property
    def size(self) -> Size:
        return self.window_height, self.window_width

    @property
    def shrinks_by(self) -> float:
        return min(self.height / self.resized_height, self.width / self.resized_width)

    @property
    def is_wasteful(self) -> bool:
        """Whether most of the resized box lies outside the window, as for a long strip."""
        return self.resized_height * self.resized_width > 4 * self.window_height * self.window_width

    def shown(self, down: float, across: float) -> tuple[float, float, float, float]:
        """The window's left, top, right and bottom, in a copy of the picture at these scales."""
        x, y = self.width / self.resized_width, self.height / self.resized_height
        left, top = self.left + self.window_left * x, self.top + self.window_top * y
        right, bottom = left + self.window_width * x, top + self.window_height * y
        return left * across, top * down, right * across, bottom * down

    def reduced(self, factor: int) -> "Cut":
        """The same for a picture that was decoded so many times smaller."""
        top, left, height, width = (edge // factor for edge in self[:4])
        return Cut(top, left, height, width, *self[4:])


def cuts_of(view: Image, sizes: Ints, draws: Array) -> list[Cut]:
    """`sizes` has a height and width for each picture, and `draws` has DRAWS uniform numbers."""
    shape, corner, flips = view.shape, np.zeros_like(sizes), draws[:, :1] < view.flip
    if shape and view.draws_area:
        corner, box = _random_boxes(view, sizes, draws)
        resized = window = np.broadcast_to(shape, sizes.shape)
        start = np.zeros_like(sizes)
    else:
        box, resized = sizes, _resized(view, sizes)
        window = np.broadcast_to(shape, sizes.shape) if shape else resized
        spare = resized - window
        start = _placed(spare, draws) if view.crop == "random" else np.rint(spare / 2)
    table = np.hstack([corner, box, resized, start, window, flips]).astype(np.int64)
    return list(map(Cut._make, table.tolist()))


def _resized(view: Image, sizes: Ints) -> Array:
    shape = view.shape
    if view.resize:
        scaled: Array = sizes * view.resize // sizes.min(axis=1, keepdims=True)
        return scaled
    if shape is None or view.crop is None:
        return np.broadcast_to(shape or sizes, sizes.shape)
    # Just enough to cover the shape.
    covering: Array = np.maximum(shape, sizes * shape[::-1] // sizes[:, ::-1])
    return covering


def _random_boxes(view: Image, sizes: Ints, draws: Array) -> tuple[Array, Array]:
    """RandomResizedCrop: the first try that fits, or else the centre at the nearest ratio."""
    tries = draws[:, 3:].reshape(-1, _TRIES, 2)
    area = sizes.prod(axis=1, keepdims=True) * np.interp(tries[..., 0], (0, 1), view.scale)
    ratio = np.exp(np.interp(tries[..., 1], (0, 1), np.log(view.ratio)))
    boxes = np.rint(np.sqrt(np.stack([area / ratio, area * ratio], axis=2)))
    fits = ((boxes > 0) & (boxes <= sizes[:, None])).all(axis=2)
    drawn = boxes[np.arange(len(sizes)), fits.argmax(axis=1)]
    widest = np.stack([sizes[:, 1] / view.ratio[0], sizes[:, 0] * view.ratio[1]], axis=1)
    central = np.clip(np.rint(widest), 1, sizes)
    found = fits.any(axis=1, keepdims=True)
    corner = np.where(found, _placed(sizes - drawn, draws), (sizes - central) // 2)
    return corner, np.where(found, drawn, central)


def _placed(spare: Array, draws: Array) -> Array:
    corner: Array = np.floor(draws[:, 1:3] * (spare + 1))
    return corner
