"""`--media-info`: the length of sound or video, its rate or size, and whether all of it decodes."""

import pyarrow as pa

from catalog.annotate.annotators.base import Annotator, BatchFunction, Flag
from loaders.errors import RowError, ShardcatError

_TYPES = {"seconds": pa.float64(), "rate": pa.int32(), "channels": pa.int32()}
_TYPES |= dict.fromkeys(("width", "height", "frames"), pa.int32())


class MediaInfo(Annotator):
    FLAGS = (Flag("media_info", "COL", "COL_seconds, COL_valid, and the rate or size."),)

    def __init__(self, as_: str | None, media_info: str) -> None:
        self.prefix = as_ or media_info
        self.name, self.identity = f"{self.prefix}_info", f"media info of {media_info}"
        self.inputs, self._column = [media_info], media_info

    def start(self) -> BatchFunction:
        return self._measure

    def _measure(self, batch: pa.RecordBatch) -> dict[str, pa.Array]:
        # Here, since the decoders would slow the start of every command.
        from loaders.media.images import content_of
        from loaders.media.measure import measure

        folder, found = (batch.schema.metadata or {})[b"folder"].decode(), []
        for value in batch[self._column]:
            try:
                content = content_of(value.as_py(), lambda _: folder, 0)
                if not isinstance(content, bytes | None):
                    raise ShardcatError(f"{self._column!r} does not hold one encoded clip per row.")
                found.append(measure(content) if content else {})
            except RowError:
                found.append({})
        columns = {n: pa.array([each.get(n) for each in found], kind) for n, kind in _TYPES.items()}
        return columns | {"valid": pa.array(list(map(bool, found)))}
