"""The seam for decoders: which one a column gets, once it has been read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from loaders.arrays.columns import Column
from loaders.arrays.from_json import UNSEEN
from loaders.media.sniff import are_images


class Decoder(Protocol):
    @property
    def takes_views(self) -> bool:
        """Whether bytes may come as memoryviews of their files, which saves a copy."""

    @property
    def is_costly(self) -> bool:
        """Whether it does enough work outside the GIL to be worth threads."""

    def decode(self, values: list[Any], folder_of: Callable[[int], str]) -> Column:
        """The decoded column. A bad value raises RowError.

        `folder_of` gives the folder that a path in the value at some place is relative to.
        """


@dataclass(frozen=True)
class _IfImages:
    """For a column that the build did not see: it is decoded where it proves to hold images."""

    images: Decoder
    is_costly: bool
    takes_views = False

    def decode(self, values: list[Any], folder_of: Callable[[int], str]) -> Column:
        return self.images.decode(values, folder_of) if are_images(values) else values


def by_kind(images: Decoder) -> dict[str, Decoder]:
    """The decoder for each kind of column that has one."""
    return {
        "image": images,
        "image?": _IfImages(images, images.is_costly),
        UNSEEN: _IfImages(images, False),
    }
