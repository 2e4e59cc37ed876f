"""Masks and depth maps: which columns hold them, and how `images=` decodes them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from loaders.arrays.columns import Column
from loaders.errors import UsageError
from loaders.media.codec import Codec, Job
from loaders.media.image.options import Size

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MASK = re.compile(
    r"(mask|seg|segm|semseg|segmentation|semantic|panoptic|annotation|label|depth|disparity)"
    r"(map|mask)?s?|trimaps?"
)


def words_of(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


@lru_cache(4096)
def is_mask(name: str) -> bool:
    """By a whole word of the name: `seg.png` and `labelIds` are, and `masked_image` is not."""
    return any(map(_MASK.fullmatch, words_of(name)))


def refuse_stray_mask(mask: str, moving_photos: Sequence[str]) -> None:
    """A mask that is cut on its own looks right, and marks other pixels than its photo's."""
    if moving_photos:
        raise UsageError(
            f"{mask!r} would not follow the random crops and flips of {moving_photos[0]!r}. In "
            f"decoders=, give it Image(like={moving_photos[0]!r}), or to cut it on its own, an "
            "Image with mode=None."
        )


@dataclass(frozen=True)
class Masks(Codec):
    """As `Photos`, with the stored values. It turns and crops them as that does their photos."""

    as_tensors: bool
    size: Size | None = None
    skips_other_values = turns_with_photo = True

    def decode(self, job: Job) -> Column:
        return list(map(self.mask, job.contents, job.leaders))

    def mask(self, content: bytes, photo: bytes | None) -> Any:
        # Here, as a build asks only about names, and Pillow is slow to import.
        from PIL import Image, ImageOps

        from loaders.media.image.picture import Picture, opened
        from loaders.media.pillow import as_array, decoded

        turn = None
        if photo is not None and (leader := opened(photo, True)).is_turned:
            (picture := Picture(content, True)).turn_with(leader)
            turn = picture.turn
        image, size = decoded(content, None, turn), self.size
        if size and image.size != size[::-1]:
            image = ImageOps.fit(image, size[::-1], Image.Resampling.NEAREST)
        return as_array(image).transpose(2, 0, 1) if self.as_tensors else image
