"""`loaders.Boxes`: bounding boxes that go wherever their picture's pixels go."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from loaders.arrays.columns import Array, Column, Several, is_list, is_number, numpy_dtype
from loaders.arrays.ragged import Ragged
from loaders.errors import RowError, UsageError
from loaders.media.codec import Codec, Job, Types, require_columns
from loaders.media.image.cuts import Cut
from loaders.media.image.options import Size
from loaders.media.image.stored_boxes import mirrored, on_picture, parsed_boxes
from loaders.media.image.views import ImageViews

_USUAL = "classes", "class_names", "crowd", "difficult", "masks"
"""The columns of the COCO, YOLO and VOC layouts that have an entry for each box."""
_SIDES = "height", "width"


@dataclass(frozen=True)
class Boxes:
    """Decode a column of boxes, as x1, y1, x2, y2 in pixels, to float32 tensors of (boxes, 4).

        decoders={"image": Image(640, crop="pad", flip=0.5), "boxes": Boxes(like="image")}

    They follow the picture's EXIF turn, crop, resize, flips and padding, and are clipped to it.
    Those with no area left are dropped. A batch has a list, with a tensor for each row.

    Args:
        like: The column of pictures. `decoders` must give it an `Image`, or a list of them.
        also: Columns with an entry for each box, which is dropped with it. Beside `boxes`, the
            lists `classes`, `class_names`, `crowd`, `difficult` and `masks` need not be named.
    """

    like: str
    _: KW_ONLY
    also: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.like, str):
            raise UsageError(f"Boxes' like is {self.like!r}. Give the name of a column.")
        if not (isinstance(self.also, list | tuple) and all(isinstance(n, str) for n in self.also)):
            raise UsageError(f"Boxes' also is {self.also!r}. Give a list, as in ['classes'].")
        object.__setattr__(self, "also", tuple(dict.fromkeys(self.also)))


def usual_beside(key: str) -> list[str]:
    """`classes` and the like for `boxes`, and `gt_classes` for `gt_boxes`."""
    return [key.removesuffix("boxes") + name for name in _USUAL] if key.endswith("boxes") else []


@dataclass(frozen=True)
class BoxViews(Codec):
    photos: ImageViews
    """As for a mask that is like the same column."""
    also: Sequence[str]
    usual: Sequence[str]
    """They join `also` if they prove to be lists."""
    masks: Mapping[str, str | None]
    """The columns of pictures that are like the same column, with their modes."""
    dtypes: Mapping[str, np.dtype[Any]] = field(default_factory=dict)
    """Of the lists of numbers and flags, since an empty list does not tell."""
    takes_column, is_costly = True, False

    @property
    def draws(self) -> int:
        return self.photos.draws

    @property
    def is_random(self) -> bool:
        return self.photos.is_random

    @property
    def follows(self) -> str | None:
        return self.photos.follows

    @property
    def reads(self) -> Sequence[str]:
        return *self.photos.reads, *_SIDES

    @property
    def changes(self) -> Sequence[str]:
        return self.also

    def among(self, types: Types) -> "BoxViews":
        require_columns("Boxes' also", self.also, types)
        also = *self.also, *(name for name in self.usual if is_list(types.get(name)))
        items = {name: types[name].value_type for name in also if is_list(types[name])}
        dtypes = {n: numpy_dtype(t) for n, t in items.items() if is_number(t) or t == pa.bool_()}
        return replace(self, also=also, usual=(), dtypes=dtypes)

    def decode(self, job: Job) -> Column:
        placed = [self._placed(job, row) for row in range(len(job.contents))]
        boxes, sizes = zip(*placed, strict=True)
        counts = list(map(len, boxes))
        entries = {
            name: [
                self._entries(name, *pair) for pair in zip(job.others[name], counts, strict=True)
            ]
            for name in self.also
            if name in job.others
        }
        spans = [slice(*span) for span in pairwise([0, *np.cumsum(counts).tolist()])]
        views: list[Column] = []
        others: dict[str, list[Column]] = {name: [] for name in entries}
        for view, cuts in enumerate(self._cuts(job, sizes)):
            moved = _moved(np.concatenate(boxes), np.repeat(cuts, counts, axis=0))
            is_kept = (moved[:, 2] > moved[:, 0]) & (moved[:, 3] > moved[:, 1])
            kept = [np.flatnonzero(is_kept[span]) for span in spans]
            views.append(Ragged(moved[span][at] for span, at in zip(spans, kept, strict=True)))
            for name, rows in entries.items():
                each = zip(rows, kept, cuts, strict=True)
                others[name].append(Ragged(self._kept(name, view, *row) for row in each))
        for name, columns in others.items():
            job.changed[name] = Several(columns) if self.photos.is_list else columns[0]
        return Several(views) if self.photos.is_list else views[0]

    def _placed(self, job: Job, row: int) -> tuple[Array, Size | None]:
        """A row's boxes on its picture as that is decoded, and the picture's size."""
        boxes, content = parsed_boxes(job.contents[row]), job.leaders[row]
        if content is None:
            if len(boxes):
                raise RowError(f"it has boxes, and {self.follows!r} has no picture")
            return boxes, None
        sides = [job.others[side][row] for side in _SIDES]
        return on_picture(boxes, content, sides, self.photos.views[0].exif)

    def _cuts(self, job: Job, sizes: Sequence[Size | None]) -> list[list[Cut]]:
        """Each view's cut of each row. Those of a row with no picture are empty."""
        views = [[Cut(*[0] * 11)] * len(sizes) for _ in self.photos.views]
        if found := {row: size for row, size in enumerate(sizes) if size}:
            made = self.photos.cuts(job.subset(list(found)), list(found.values()))
            for view, cuts in zip(views, made, strict=True):
                for row, cut in zip(found, cuts, strict=True):
                    view[row] = cut
        return views

    def _entries(self, name: str, value: Any, count: int) -> Any:
        """A row's list in one of `also`, with numbers and flags as an array."""
        if value is None and count:
            return None
        value = [] if value is None else value
        is_array = isinstance(value, np.ndarray) and value.ndim and name not in self.masks
        if not (is_array or isinstance(value, list)):
            raise RowError(f"{name!r} holds no list, with an entry for each box")
        if len(value) != count:
            raise RowError(f"it has {count} boxes, and {name!r} has {len(value)} entries")
        if is_array or (name not in self.dtypes and name not in self.masks):
            return value
        if any(entry is None for entry in value):
            raise RowError(f"{name!r} has NULL for one of its boxes")
        return value if name in self.masks else np.array(value, self.dtypes[name])

    def _kept(self, name: str, view: int, entries: Any, kept: Array, cut: Cut) -> Any:
        if not isinstance(entries, list):
            return entries if entries is None else entries[kept]
        chosen = [entries[at] for at in kept.tolist()]
        if name not in self.masks:
            return chosen
        masks = [np.asarray(mask[view] if self.photos.is_list else mask) for mask in chosen]
        if len({mask.shape for mask in masks}) > 1:
            raise RowError(f"the images in {name!r} differ in size or channels")
        nothing = np.empty((0, len(self.masks[name] or "L"), *cut.padded_size), np.uint8)
        stacked = np.stack(masks) if masks else nothing
        return stacked[:, 0] if stacked.shape[1] == 1 else stacked


def _moved(boxes: Array, cuts: Array) -> Array:
    """Where each box lies in its view, as float32. `cuts` has the fields of a Cut for each."""
    # Of each pair of fields, x comes first here.
    corner, part, resized, start, window = (cuts[:, [at + 1, at]] for at in range(0, 10, 2))
    ends = (boxes.reshape(-1, 2, 2) - corner[:, None]) * resized[:, None] / part[:, None]
    inside = np.clip(ends - start[:, None], 0, window[:, None]).reshape(-1, 4)
    moved: Array = mirrored(inside, window, cuts[:, 10:12]) + cuts[:, [13, 12, 13, 12]]
    return moved.astype(np.float32)
