"""`decode="gpu"`: plain JPEGs travel encoded, and nvJPEG decodes each batch of them at once."""

from collections.abc import Callable
from typing import Any

import torch

from loaders import collate, settings
from loaders.arrays.columns import Column
from loaders.errors import RowError, UsageError, reason
from loaders.media.images import Images, content_of, plain_jpeg_shape


class Encoded(bytes):
    """A JPEG on its way to the device."""


class LeaveJpegs(Images):
    """Decodes only what nvJPEG would refuse, or get wrong: EXIF-rotated, CMYK or truncated."""

    takes_views = False

    def decode(self, values: list[Any], folder_of: Callable[[int], str]) -> Column:
        most = settings.PIXELS.value
        return [
            Encoded(value)
            if isinstance(value, bytes)
            and value.endswith(b"\xff\xd9")
            and plain_jpeg_shape(value, most)
            else self._decode_one(value)
            for value in (content_of(v, folder_of, at) for at, v in enumerate(values))
        ]


class JpegStage:
    """Finishes a batch that `LeaveJpegs` began, on the current stream."""

    def __init__(self, size: tuple[int, int] | None) -> None:
        try:
            from torchvision.io import decode_jpeg
        except (ImportError, RuntimeError) as error:
            raise UsageError(
                f"decode='gpu' needs torchvision, built for this torch ({reason(error)})."
            ) from error
        self._decode_jpeg, self._size = decode_jpeg, size

    def __call__(self, batch: dict[str, Any], device: torch.device) -> dict[str, Any]:
        return {
            name: self._decoded(column, device)
            if isinstance(column, list) and Encoded in set(map(type, column))
            else column
            for name, column in batch.items()
        }

    def _decoded(self, column: list[Any], device: torch.device) -> Any:
        jpegs = [value for value in column if type(value) is Encoded]
        if device.type == "cuda":
            # nvJPEG writes its output at once, into memory that queued kernels may still use.
            torch.cuda.current_stream(device).synchronize()
        try:
            buffers = [torch.frombuffer(bytearray(jpeg), dtype=torch.uint8) for jpeg in jpegs]
            found = map(self._fitted, self._decode_jpeg(buffers, mode="RGB", device=device))
        except RuntimeError:
            found = (self._on_cpu(jpeg).to(device) for jpeg in jpegs)  # type: ignore[assignment]
        images = [next(found) if type(value) is Encoded else value for value in column]
        if not all(isinstance(i, torch.Tensor) and i.shape == images[0].shape for i in images):
            return images
        return torch.stack(images).contiguous(memory_format=torch.channels_last)

    def _on_cpu(self, jpeg: bytes) -> torch.Tensor:
        try:
            return collate.to_tensor(Images("tensor", self._size).decode([bytes(jpeg)], str)[0])
        except RowError as error:
            raise RowError(
                f"A row cannot be read: {reason(error)}. `catalog verify --deep` names it."
            ) from error

    def _fitted(self, image: torch.Tensor) -> torch.Tensor:
        """Scaled to cover the wanted size, and cropped about the centre."""
        _, height, width = image.shape
        if self._size in (None, (height, width)):
            return image
        assert self._size is not None
        scale = min(height / self._size[0], width / self._size[1])
        rows, columns = (round(side * scale) for side in self._size)
        crop = image.narrow(1, (height - rows) // 2, rows).narrow(
            2, (width - columns) // 2, columns
        )
        resized = torch.nn.functional.interpolate(
            crop[None].float(), self._size, mode="bilinear", antialias=True
        )
        result: torch.Tensor = resized[0].round().clamp(0, 255).to(torch.uint8)
        return result
