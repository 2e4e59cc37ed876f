"""`--image-info`: upright width and height, and whether the whole image decodes."""

from dataclasses import dataclass
from typing import Annotated

import pyarrow as pa

from catalog.annotate.annotators._contents import Lack, map_contents
from catalog.annotate.annotators._verdicts import GivesVerdicts
from catalog.annotate.annotators.base import BatchFunction
from catalog.options import COLUMN, Option


@dataclass
class ImageInfo(GivesVerdicts):
    image_info: Annotated[
        str,
        Option(
            COLUMN,
            "These images' upright COL_width and COL_height, and COL_valid, which is false for "
            "one that does not decode to its end, and NULL where there is none.",
        ),
    ]

    def __post_init__(self) -> None:
        self.prefix, self.inputs = self.as_ or self.image_info, [self.image_info]
        self.name, self.identity = f"{self.prefix}_info", f"image info of {self.image_info}"

    def start(self) -> BatchFunction:
        return self._measure

    def _measure(self, batch: pa.RecordBatch) -> dict[str, pa.Array]:
        # Here, since Pillow would slow the start of every command.
        from loaders.media.images import pixels_of
        from loaders.media.pillow import prepare_pillow

        prepare_pillow()
        unfit = f"{self.image_info!r} does not hold one encoded image per row."
        found = map_contents(lambda data: pixels_of(data).shape, batch, self.image_info, unfit)
        sizes = [None if isinstance(shape, Lack) else shape for shape in found]
        return {
            "width": pa.array([size and size[2] for size in sizes], pa.int32()),
            "height": pa.array([size and size[1] for size in sizes], pa.int32()),
            "valid": self.verdicts(found),
        }
