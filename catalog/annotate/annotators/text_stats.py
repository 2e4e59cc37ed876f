"""`--text-stats`: what the quality rules of Gopher and FineWeb measure, as one struct."""

import pyarrow as pa

from catalog.annotate.annotators.base import Annotator, BatchFunction, Flag
from catalog.annotate.text.column import text_column
from catalog.annotate.text.stats import text_stats


class TextStats(Annotator):
    FLAGS = (Flag("text_stats", "COL", "COL_stats, for gopher_quality() and the like."),)
    IS_INDEXED, MACROS = True, "quality_macros"
    NULL_WARNING = "There is no text in %s, which the quality macros neither keep nor drop."

    def __init__(self, as_: str | None, text_stats: str) -> None:
        self.name = self.prefix = as_ or f"{text_stats}_stats"
        self.identity, self.inputs, self._column = (
            f"statistics of {text_stats}",
            [text_stats],
            text_stats,
        )

    def start(self) -> BatchFunction:
        return self._measure

    def _measure(self, batch: pa.RecordBatch) -> pa.Array:
        return text_stats(text_column(batch, self._column))
