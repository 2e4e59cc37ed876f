"""Turn hues with sums of bytes, in half the time that going to HSV and back takes.

A turn keeps each pixel's greatest and least level, and moves it round the hexagon of the colours
that have those two. A third of a turn swaps the channels, and swapping red with blue reverses the
direction. That leaves a turn forwards by a share of one side, which is a sixth. Green then gains
what red exceeds blue by, or loses what blue exceeds red by, beyond a slack: the rest of the side's
length. The other channels do likewise.
"""

from itertools import pairwise

import numpy as np

from loaders.arrays.columns import Array
from loaders.media.image.color import opencv

_PIXELS = 400_000  # About so many share each call. With fewer, threads wait more for the GIL.


def turn_hues(views: list[Array], turns: Array) -> None:
    """In place. The views are contiguous RGB, and a whole turn is 1."""
    turns = np.trunc(turns * 255) / 255  # In the steps that torchvision has Pillow take.
    groups = np.cumsum([view.size // 3 for view in views]) // _PIXELS
    starts = np.flatnonzero(np.diff(groups, prepend=-1)).tolist()
    for start, end in pairwise([*starts, len(views)]):
        _turn_together([view.reshape(1, -1, 3) for view in views[start:end]], turns[start:end])


def _turn_together(rows: list[Array], turns: Array) -> None:
    """Each view is one row of pixels. Their channels are laid end to end, in three planes."""
    cv2, thirds = opencv(), np.rint(3 * turns).astype(int)
    sixths = 6 * turns - 2 * thirds
    ends = np.cumsum([0, *(row.shape[1] for row in rows)]).tolist()
    spans = [np.s_[:, start:end] for start, end in pairwise(ends)]
    planes = list(np.empty((3, 1, ends[-1]), np.uint8))
    channels = [
        [plane[span] for plane in (planes if sixth > 0 else planes[::-1])]
        for span, sixth in zip(spans, sixths.tolist(), strict=True)
    ]
    for row, own in zip(rows, channels, strict=True):
        cv2.split(row, own)
    _turn_forwards(planes, spans, np.abs(sixths))
    for row, own, first in zip(rows, channels, (-thirds % 3).tolist(), strict=True):
        cv2.merge(own[first:] + own[:first], row)


def _turn_forwards(planes: list[Array], spans: list[tuple[slice, slice]], shares: Array) -> None:
    """Each span by its share of a sixth. OpenCV's sums stop at 0 and at 255."""
    cv2, (red, green, blue) = opencv(), planes
    most, least = np.maximum(red, green), np.minimum(red, green)
    slack = np.maximum(most, blue, out=most) - np.minimum(least, blue, out=least)
    for span, rest in zip(spans, (1 - shares).tolist(), strict=True):
        cv2.convertScaleAbs(own := slack[span], own, rest)
    raised = [cv2.add(plane, slack) for plane in planes]
    gains = [cv2.subtract(planes[at - 1], raised[at - 2]) for at in range(3)]
    losses = [cv2.subtract(planes[at - 2], raised[at - 1], raised[at - 1]) for at in range(3)]
    for plane, gain, loss in zip(planes, gains, losses, strict=True):
        cv2.subtract(cv2.add(plane, gain, plane), loss, plane)
        np.maximum(np.minimum(plane, most, out=plane), least, out=plane)
