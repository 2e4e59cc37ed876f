"""`--image-info`: upright width and height, and whether the whole image decodes."""

import numpy as np
import pyarrow as pa

from catalog.annotate.annotators.base import Annotator, BatchFunction, Flag
from loaders.errors import RowError, ShardcatError


class ImageInfo(Annotator):
    FLAGS = (Flag("image_info", "COL", "COL_width, COL_height and COL_valid."),)

    def __init__(self, as_: str | None, image_info: str) -> None:
        self.prefix = as_ or image_info
        self.name, self.identity = f"{self.prefix}_info", f"image info of {image_info}"
        self.inputs, self._column = [image_info], image_info

    def start(self) -> BatchFunction:
        return self._measure

    def _measure(self, batch: pa.RecordBatch) -> dict[str, pa.Array]:
        from loaders.media.images import Images  # Pillow would slow the start of every command.

        decoder, sizes = Images("tensor"), list[tuple[int, ...] | None]()
        folder = (batch.schema.metadata or {})[b"folder"].decode()
        for value in batch[self._column].to_pylist():
            try:
                pixels = decoder.decode([value], lambda _: folder)[0]
            except RowError:
                pixels = None
            if pixels is not None and not isinstance(pixels, np.ndarray):
                raise ShardcatError(f"{self._column!r} does not hold one encoded image per row.")
            sizes.append(None if pixels is None else pixels.shape)
        return {
            "width": pa.array([size and size[2] for size in sizes], pa.int32()),
            "height": pa.array([size and size[1] for size in sizes], pa.int32()),
            "valid": pa.array([size is not None for size in sizes]),
        }
