"""`--media-info`: the length of sound or video, its rate or size, and whether all of it decodes."""

from dataclasses import dataclass
from typing import Annotated

import pyarrow as pa

from catalog.annotate.annotators._contents import Lack, map_contents
from catalog.annotate.annotators._verdicts import GivesVerdicts
from catalog.annotate.annotators.base import BatchFunction
from catalog.options import COLUMN, Option

_TYPES = {"seconds": pa.float64(), "rate": pa.int32(), "channels": pa.int32()}
_TYPES |= dict.fromkeys(("width", "height", "frames"), pa.int32())


@dataclass
class MediaInfo(GivesVerdicts):
    media_info: Annotated[
        str,
        Option(
            COLUMN,
            "These clips' COL_seconds, COL_valid, COL_rate and COL_channels, and for video "
            "COL_width, COL_height and COL_frames. Needs the audio extra.",
        ),
    ]
    SPANS_AS = "file or empty"

    def __post_init__(self) -> None:
        self.prefix, self.inputs = self.as_ or self.media_info, [self.media_info]
        self.name, self.identity = f"{self.prefix}_info", f"media info of {self.media_info}"

    def start(self) -> BatchFunction:
        return self._measure

    def _measure(self, batch: pa.RecordBatch) -> dict[str, pa.Array]:
        # Here, since the decoders would slow the start of every command.
        from loaders.media.measure import measure

        unfit = f"{self.media_info!r} does not hold one encoded clip per row."
        found = map_contents(
            lambda data: measure(data) if data else {}, batch, self.media_info, unfit
        )
        facts = [{} if isinstance(each, Lack) else each for each in found]
        columns = {n: pa.array([each.get(n) for each in facts], kind) for n, kind in _TYPES.items()}
        return columns | {"valid": self.verdicts(found)}
