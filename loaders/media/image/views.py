"""Decode each picture of a column once, and make all its views."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loaders import settings
from loaders.arrays.columns import Column, Several
from loaders.errors import RowError, warn_once
from loaders.media.codec import Codec, Job
from loaders.media.image import render
from loaders.media.image.cuts import DRAWS, Cut, cuts_of
from loaders.media.image.options import Image, Size
from loaders.media.image.picture import Picture, Stored, opened

_LEFT_TO_RESIZE = 2  # After the DCT has shrunk it. With less, its coarser filter would show.
_SAME_SHAPE = 0.02


@dataclass(frozen=True)
class ImageViews(Codec):
    views: Sequence[Image]
    is_list: bool
    leader: tuple[str, bool] | None = None
    """The column that it is like, and whether that one heeds EXIF."""
    takes_arrays = True

    @property
    def draws(self) -> int:
        return DRAWS * len(self.views)

    @property
    def is_random(self) -> bool:
        return any(view.crop == "random" or 0 < view.flip < 1 for view in self.views)

    @property
    def follows(self) -> str | None:
        return self.leader and self.leader[0]

    def decode(self, job: Job) -> Column:
        pictures, sizes, cuts = self.planned(job)
        rooms = [_room(view, own, job) for view, own in zip(self.views, cuts, strict=True)]
        for at, (picture, size) in enumerate(zip(pictures, sizes, strict=True)):
            self._draw(picture, size, [own[at] for own in cuts], rooms, at)
        columns = [
            [view.transpose(2, 0, 1) for view in room]
            if isinstance(room, list)
            else room.transpose(0, 3, 1, 2)
            for room in rooms
        ]
        return Several(columns) if self.is_list else columns[0]

    def planned(self, job: Job) -> tuple[list[Picture | Stored], list[Size], list[list[Cut]]]:
        """The pictures, the sizes that they are cut by, and each view's cut of each."""
        most, first = settings.PIXELS.value, self.views[0]
        pictures = [opened(content, first.exif) for content in job.contents]
        for picture in pictures:
            picture.check(most)
        sizes = [picture.size for picture in pictures]
        if self.leader:
            sizes = list(map(self._leading_size, pictures, job.leaders))
        draws = np.split(job.draws, len(self.views), axis=1)
        cuts = [cuts_of(v, np.array(sizes), own) for v, own in zip(self.views, draws, strict=True)]
        for view, own in zip(self.views, cuts, strict=True):
            if view.resize and not view.size:
                settings.PIXELS.check(max(cut.size[0] * cut.size[1] for cut in own), "its resize")
        return pictures, sizes, cuts

    def _leading_size(self, own: Picture | Stored, content: Any) -> Size:
        size = own.size
        if content is None or self.leader is None:
            return size
        name, leader = self.leader[0], opened(content, self.leader[1])
        if own.has_palette and self.views[0].mode:
            warn_once(f"A palette image that is like {name!r} loses its ids. Give it mode=None.")
        if leader.is_turned and not own.is_turned:
            warn_once(
                f"A picture in {name!r} is turned by its EXIF, and the one like it is not. If that "
                f"was drawn on the stored pixels, give {name!r} exif=False."
            )
        if not any(view.size or view.resize for view in self.views):
            return size
        height, width = leader.size
        if abs(size[0] * width / height - size[1]) > max(_SAME_SHAPE * size[1], 1):
            raise RowError(
                f"its {size[1]} x {size[0]} image is not shaped like the {width} x {height} one in "
                f"{name!r}. If only that one has an EXIF orientation, give it exif=False"
            )
        return height, width

    def _draw(
        self, picture: Picture | Stored, size: Size, cuts: list[Cut], rooms: list[Column], at: int
    ) -> None:
        mode, is_own = self.views[0].mode, size == picture.size
        factor, bottom = 1, picture.size[0]
        if is_own and mode:
            factor = picture.factor_for(min(cut.shrinks_by for cut in cuts) / _LEFT_TO_RESIZE)
            bottom = max(cut.top + cut.height for cut in cuts)
        pixels = picture.pixels(mode, factor, bottom)
        scales = picture.size[0] / size[0], picture.size[1] / size[1]
        for cut, room in zip(cuts, rooms, strict=True):
            if mode is None:
                room[at] = render.nearest(pixels, cut, *scales)
            elif is_own and not any(edge % factor for edge in cut[:4]):
                render.smooth(pixels, cut.reduced(factor) if factor > 1 else cut, room[at])
            elif is_own:  # Its box now ends inside pixels.
                render.smooth_box(pixels, cut, 1 / factor, 1 / factor, room[at])
            else:
                render.smooth_box(pixels, cut, *scales, room[at])


def _room(view: Image, cuts: list[Cut], job: Job) -> Column:
    """One array if the views will be alike. Stored values may have any type and channels."""
    if view.mode is None:
        return [None] * len(cuts)
    if len({cut.size for cut in cuts}) == 1:
        return job.allocate((len(cuts), *cuts[0].size, len(view.mode)))
    return [np.empty((*cut.size, len(view.mode)), np.uint8) for cut in cuts]
