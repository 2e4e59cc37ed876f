"""`loaders.Color`: torchvision's colour augmentations, and what is drawn for each view."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from loaders.arrays.columns import Array
from loaders.errors import UsageError
from loaders.media.codec import library

Strength: TypeAlias = float | tuple[float, float]

COLOR_DRAWS = 13
"""For each view: four chances, the blur's sigma, four amounts, and four that order those."""
BRIGHTNESS, CONTRAST, SATURATION, HUE, NO_STEP = range(5)

_UNCHANGED = 1, 1, 1, 0
_BOUNDS = *[(0, 1e6)] * 3, (-0.5, 0.5)
_SIGMAS = 0.1, 2


@dataclass(frozen=True)
class Color:
    """Random changes of colour, for an `Image`. Each is off by default. It needs the extra `color`.

        Image(224, crop="random", color=Color((0.4, 0.4, 0.2, 0.1), p=0.8, gray=0.2, blur=0.5))

    They follow the crop, in the order below, and are drawn anew for each view as crops are.

    Args:
        jitter: ColorJitter's brightness, contrast, saturation and hue, each a strength or a
            (least, most). They are applied in a random order.
        p: The chance of the jitter. Default 1.
        gray: The chance of grey, as in RandomGrayscale.
        blur: The chance of a GaussianBlur of 9 x 9, with a sigma from 0.1 to 2.
        solarize: The chance of inverting the levels from 128 up, as in RandomSolarize.
    """

    jitter: Sequence[Strength] = (0, 0, 0, 0)
    _: KW_ONLY
    p: float = 1
    gray: float = 0
    blur: float = 0
    solarize: float = 0

    def __post_init__(self) -> None:
        is_four = isinstance(self.jitter, Sequence) and len(self.jitter) == 4
        if not (is_four and all(map(_range, self.jitter, _UNCHANGED, _BOUNDS))):
            raise UsageError(
                f"Color's jitter is {self.jitter!r}. Give brightness, contrast, saturation and "
                "hue, as in (0.4, 0.4, 0.2, 0.1). Each may be a (least, most). Hue goes up to 0.5."
            )
        object.__setattr__(self, "jitter", tuple(self.jitter))
        for name in "p", "gray", "blur", "solarize":
            if not rises(0, chance := getattr(self, name), 1):
                raise UsageError(f"Color's {name} is {chance!r}. Give a chance from 0 to 1.")
        opencv()


class Recolors(NamedTuple):
    """What was drawn for some views. Each array has a row for each view."""

    steps: Array
    """The jitter's four, in their order, as places in `Color.jitter`. Any NO_STEP comes last."""
    amounts: Array
    """One for each step."""
    grays: Array
    sigmas: Array
    """0 for no blur."""
    solarizes: Array


def recolors_of(colors: Sequence[Color], draws: Array, has_color: bool) -> Recolors:
    """`draws` has COLOR_DRAWS uniform numbers for each view. The Colors share its rows evenly."""

    def by_view(values: list[Any]) -> Array:
        return np.repeat(values, len(draws) // len(colors), axis=0)

    chances = by_view([(color.p, color.gray, color.blur, color.solarize) for color in colors])
    jitters, grays, blurs, solarizes = (draws[:, :4] < chances).T
    ranges = by_view([list(map(_range, color.jitter, _UNCHANGED, _BOUNDS)) for color in colors])
    amounts = ranges[..., 0] + draws[:, 5:9] * (ranges[..., 1] - ranges[..., 0])
    is_taken = jitters[:, None] & (amounts != _UNCHANGED)
    is_taken[:, SATURATION:] &= has_color
    order = np.where(is_taken, draws[:, 9:], 1).argsort()
    rows = np.arange(len(draws))[:, None]
    steps = np.where(is_taken[rows, order], order, NO_STEP)
    sigmas = blurs * np.interp(draws[:, 4], (0, 1), _SIGMAS)
    return Recolors(steps, amounts[rows, order], grays & has_color, sigmas, solarizes)


@cache
def opencv() -> Any:
    """With its own threads off: they would contend with the loader's, and a fork loses them.

    Making a Color calls this, so that a forked worker never has to stop threads that it lacks.
    """
    cv2 = library("cv2", "color", "loaders.Color")
    cv2.setNumThreads(1)
    return cv2


def _range(given: Any, unchanged: float, bounds: tuple[float, float]) -> tuple[float, ...] | None:
    """The least and the most that a strength stands for, or None if it is not one."""
    if rises(0, given):
        given = max(unchanged - given, bounds[0]), unchanged + given
    is_pair = isinstance(given, Sequence) and len(given) == 2
    return tuple(given) if is_pair and rises(bounds[0], *given, bounds[1]) else None


def rises(*values: Any) -> bool:
    """Whether they are numbers, and none is less than the one before."""
    are_numbers = all(isinstance(value, Real) for value in values)
    return are_numbers and all(a <= b for a, b in pairwise(values))
