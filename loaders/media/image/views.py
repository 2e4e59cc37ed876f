"""Decode each picture of a column once, and make all its views."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from loaders import settings
from loaders.arrays.columns import Column, Ints, Several
from loaders.errors import RowError
from loaders.media.codec import Codec, Job, Types, require_columns
from loaders.media.image import render
from loaders.media.image.color import COLOR_DRAWS, recolors_of
from loaders.media.image.cuts import DRAWS, Cut, cuts_of, draws_by_view
from loaders.media.image.options import Image, Size
from loaders.media.image.picture import Picture, Stored, opened
from loaders.media.image.recolor import recolor

_LEFT_TO_RESIZE = 2  # After the DCT has shrunk it. With less, its coarser filter would show.


@dataclass(frozen=True)
class ImageViews(Codec):
    views: Sequence[Image]
    is_list: bool
    leader: tuple[str, bool] | None = None
    """The column that it is like, and whether that one heeds EXIF."""
    turns_with_photo: bool = False
    takes_arrays = True

    @property
    def draws(self) -> int:
        """Those of colour come last, so that they change no crop."""
        has_color = any(view.color for view in self.views)
        return (DRAWS + COLOR_DRAWS * has_color) * len(self.views)

    @property
    def takes_views(self) -> bool:
        return self.views[0].mode == "RGB"

    @property
    def is_random(self) -> bool:
        return any(view.is_random for view in self.views)

    @property
    def follows(self) -> str | None:
        return self.leader and self.leader[0]

    @property
    def is_upright_photo(self) -> bool:
        return self.views[0].exif and not (self.leader or self.turns_with_photo)

    @property
    def moves(self) -> bool:
        is_photo = not (self.leader or self.turns_with_photo)
        return is_photo and any(view.moves for view in self.views)

    @property
    def reads(self) -> Sequence[str]:
        return [name for view in self.views for name in view.size_columns]

    def among(self, types: Types) -> "ImageViews":
        require_columns("Image's size", self.reads, types)
        return self

    def decode(self, job: Job) -> Column:
        pictures, sizes, cuts = self.planned(job)
        rooms = [_room(view, own, job) for view, own in zip(self.views, cuts, strict=True)]
        windows = list(map(_windows, self.views, cuts, rooms))
        plain = zip(*map(_before_color, self.views, cuts), strict=True)
        for at, (picture, size, own) in enumerate(zip(pictures, sizes, plain, strict=True)):
            self._draw(picture, size, own, windows, at)
        self._recolor(job, cuts, windows)  # Before any padding, which keeps its `fill`.
        for view, each, drawn, room in zip(self.views, cuts, windows, rooms, strict=True):
            if view.crop == "pad":
                for at, (window, cut) in enumerate(zip(drawn, each, strict=True)):
                    room[at] = render.padded(window, cut, view.fill, room[at])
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
        if self.leader or self.turns_with_photo:
            sizes = list(map(self._leading_size, pictures, job.leaders))
        return pictures, sizes, self.cuts(job, sizes)

    def cuts(self, job: Job, sizes: Sequence[Size]) -> list[list[Cut]]:
        """Each view's cut of pictures of these sizes."""
        table, cuts = np.array(sizes), []
        for view, draws in zip(self.views, draws_by_view(job.draws, len(self.views)), strict=True):
            cuts.append(own := cuts_of(view, table, draws, _shapes(view, job)))
            if view.resize and not view.size:
                settings.PIXELS.check(max(cut.size[0] * cut.size[1] for cut in own), "its resize")
        return cuts

    def _leading_size(self, own: Picture | Stored, content: Any) -> Size:
        """It also turns the picture with its photo."""
        if content is None:
            return own.size
        photo = opened(content, self.leader is None or self.leader[1])
        if self.views[0].exif:
            own.turn_with(photo)
        if self.leader is None or not any(view.is_sized for view in self.views):
            return own.size
        if not own.is_shaped_like(photo.size):
            raise RowError(
                f"its {own.size[1]} x {own.size[0]} image is not shaped like the {photo.size[1]} x "
                f"{photo.size[0]} one in {self.leader[0]!r}"
            )
        return photo.size

    def _draw(
        self,
        picture: Picture | Stored,
        size: Size,
        cuts: Sequence[Cut],
        windows: list[list[Any]],
        at: int,
    ) -> None:
        mode, is_own = self.views[0].mode, size == picture.size
        factor, bottom = 1, picture.size[0]
        scales = picture.size[0] / size[0], picture.size[1] / size[1]
        if is_own and mode:
            factor = picture.factor_for(min([cut.shrinks_by for cut in cuts]) / _LEFT_TO_RESIZE)
            bottom, scales = max([cut.top + cut.height for cut in cuts]), (1 / factor, 1 / factor)
        pixels = picture.pixels(mode, factor, bottom)
        for view, cut, own in zip(self.views, cuts, windows, strict=True):
            if mode is None:
                own[at] = render.nearest(pixels, cut, *scales)
            elif is_own and factor == 1:
                render.smooth(pixels, cut, own[at], view.filter)
            elif is_own and not any(edge % factor for edge in cut[:4]):
                render.smooth(pixels, cut.reduced(factor), own[at], view.filter)
            else:  # Its box now ends inside pixels.
                render.smooth_box(pixels, cut, *scales, own[at], view.filter)

    def _recolor(self, job: Job, cuts: list[list[Cut]], windows: list[list[Any]]) -> None:
        if not (colors := {at: view.color for at, view in enumerate(self.views) if view.color}):
            return
        draws = np.split(job.draws[:, DRAWS * len(self.views) :], len(self.views), axis=1)
        own = np.concatenate([draws[at] for at in colors])
        how = recolors_of(list(colors.values()), own, self.views[0].mode == "RGB")
        flips = [cut.flip for at in colors for cut in cuts[at]]
        recolor([window for at in colors for window in windows[at]], how, flips)


def _before_color(view: Image, cuts: list[Cut]) -> list[Cut]:
    """The flip is left to `recolor`, which is faster at it."""
    return [cut._replace(flip=0) if cut.flip else cut for cut in cuts] if view.color else cuts


def _windows(view: Image, cuts: list[Cut], room: Column) -> list[Any]:
    """Where each view is drawn: in its room, unless it is then to be padded."""
    if view.crop != "pad":
        return room if isinstance(room, list) else list(room)
    return [view.mode and np.empty((*cut.size, len(view.mode)), np.uint8) for cut in cuts]


def _shapes(view: Image, job: Job) -> Ints | None:
    """Each picture's height and width, if its row gives them."""
    if not view.size_columns:
        return None
    shapes = list(zip(*(job.others[name] for name in view.size_columns), strict=True))
    for shape in shapes:
        if not all(isinstance(side, Real) and float(side) >= 1 and not side % 1 for side in shape):
            raise RowError(f"its size in {view.size_columns} is {shape}, and not whole pixels")
        settings.PIXELS.check(shape[0] * shape[1], f"its size in {view.size_columns}")
    return np.array(shapes, np.int64)


def _room(view: Image, cuts: list[Cut], job: Job) -> Column:
    """One array if the views will be alike. Stored values may have any type and channels."""
    if view.mode is None:
        return [None] * len(cuts)
    if view.shape or len({cut.padded_size for cut in cuts}) == 1:
        return job.allocate((len(cuts), *cuts[0].padded_size, len(view.mode)))
    return [np.empty((*cut.padded_size, len(view.mode)), np.uint8) for cut in cuts]
