"""Change the colours of a batch's views in place, with OpenCV."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from loaders.arrays.columns import Array
from loaders.media.image.color import CONTRAST, HUE, SATURATION, Recolors, opencv
from loaders.media.image.hue import turn_hues

_RADIUS = 4
_LUMA = 0.299, 0.587, 0.114
_DOWN = -0.499  # OpenCV rounds to the nearest level, and Pillow rounds down.
_NO_BLEND = 1.0, 1.0, 0.0  # A gain, a saturation and an offset.


def recolor(views: Sequence[Array], how: Recolors, flips: Sequence[int]) -> None:
    """The views are contiguous HWC, RGB or grey. It also flips, ten times as fast as numpy does.

    Each step is worked out for all views at once, so that little but OpenCV runs for each.
    """
    cv2 = opencv()
    views = [view[..., 0] for view in views] if views[0].shape[2] == 1 else views
    _jitter(views, how.steps, how.amounts)
    rest = how.grays.tolist(), _gaussians(how.sigmas), how.solarizes.tolist(), flips
    for view, gray, weights, solarize, flip in zip(views, *rest, strict=True):
        # What follows has a third of the work in grey.
        pixels = cv2.cvtColor(view, cv2.COLOR_RGB2GRAY) if gray else view
        if weights is not None:  # `GaussianBlur` is slower on bytes, and rounds the weights.
            cv2.sepFilter2D(pixels, -1, weights, weights, pixels)
        if solarize:
            np.minimum(pixels, ~pixels, out=pixels)
        if flip:
            cv2.flip(pixels, 1, pixels)
        if gray:
            cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB, view)


def _jitter(views: Sequence[Array], steps: Array, amounts: Array) -> None:
    """All but hue are linear. One that weakens cannot clip, so it shares a pass with the next."""
    is_linear = steps < HUE
    is_due = is_linear.copy()
    is_due[:, :-1] &= (amounts[:, :-1] > 1) | ~is_linear[:, 1:]
    blends = np.tile(_NO_BLEND, (len(views), 1))
    gains, saturations, offsets = blends.T  # What is still to be done to each view.
    for step, amount, linear, due in zip(steps.T, amounts.T, is_linear.T, is_due.T, strict=True):
        if (chosen := step == HUE).any():
            turn_hues(_some(views, chosen), amount[chosen])
        means = np.zeros(len(views))
        if (chosen := step == CONTRAST).any():
            levels = gains[chosen] * _mean_levels(_some(views, chosen)) + offsets[chosen]
            means[chosen] = np.trunc(levels + 0.5)
        factors = np.where(step < SATURATION, amount, 1)
        gains *= factors
        offsets[:] = offsets * factors + means * (1 - factors) + linear * _DOWN
        np.copyto(saturations, amount, where=step == SATURATION)
        if due.any():
            _blend(_some(views, due), blends[due])
            blends[due] = _NO_BLEND


def _some(views: Sequence[Array], chosen: Array) -> list[Array]:
    return list(compress(views, chosen.tolist()))


def _mean_levels(views: list[Array]) -> Array:
    red, green, blue, _ = np.array(list(map(opencv().sumElems, views))).T
    totals = red * _LUMA[0] + green * _LUMA[1] + blue * _LUMA[2] if views[0].ndim == 3 else red
    levels: Array = totals / [view.shape[0] * view.shape[1] for view in views]
    return levels


def _blend(views: list[Array], blends: Array) -> None:
    """gain * (saturation * pixel + (1 - saturation) * its grey) + offset, by the cheapest call."""
    cv2, matrices = opencv(), np.empty((len(views), 3, 4))
    gains, saturations, offsets = blends.T[..., None, None]
    matrices[..., :3] = gains * (1 - saturations) * _LUMA + gains * saturations * np.eye(3)
    matrices[..., 3:] = offsets
    for view, (gain, saturation, offset), mix in zip(views, blends.tolist(), matrices, strict=True):
        if saturation != 1:
            cv2.transform(view, mix, view)
        elif offset >= _DOWN:
            cv2.convertScaleAbs(view, view, gain, offset)
        else:
            cv2.addWeighted(view, gain, view, 0, offset, view)


def _gaussians(sigmas: Array) -> list[Array | None]:
    """Each blur's weights, or None if it would change nothing."""
    # The weights beyond this radius come to about a level together.
    radii, places = np.minimum(3.5 * sigmas, _RADIUS).astype(int), np.arange(-_RADIUS, _RADIUS + 1)
    table = np.exp(-0.5 * (places / np.where(radii, sigmas, 1)[:, None]) ** 2)
    table *= np.abs(places) <= radii[:, None]
    table = (table / table.sum(axis=1, keepdims=True)).astype(np.float32)
    return [
        table[at, _RADIUS - radius : _RADIUS + radius + 1] if radius else None
        for at, radius in enumerate(radii.tolist())
    ]
