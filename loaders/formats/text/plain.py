"""Plain text with a row on each line, in the column `text`.

An empty line is a row too, so that line n of one file pairs with line n of another.
"""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa

from loaders.formats.base import Chunk, Fields, File, Format, Subset, record_batch
from loaders.formats.text.lines import as_text, read_lines, text_cut


def scan(file: File) -> Iterator[Chunk]:
    rows = size = 0
    for lines in read_lines(file, empty_too=True):
        text = as_text(file, lines.texts, lines.numbers, rows)
        yield Chunk(len(text), {"text": text}, spans=(lines.offsets, lines.lengths))
        rows, size = rows + len(text), size + text.nbytes
    file.layout.cache_bytes = size if file.layout.cached else 0


def batches(file: File, piece: int, fields: Fields) -> Iterator[pa.RecordBatch]:
    return (record_batch(lines.texts) for lines in read_lines(file, empty_too=True))


def _write(subset: Subset, out: BinaryIO) -> None:
    for batch in filter(len, subset.batches()):
        out.write(b"\n".join(batch[0].to_pylist()) + b"\n")


FORMAT = Format(
    name="lines",
    suffixes=(),
    minor_suffixes=(".txt",),
    options=("encoding",),
    cut=lambda options: text_cut(options, "lines"),
    scan=scan,
    streams=True,
    batches=batches,
    parse=lambda record, fields, file: {"text": record.decode()},
    by_offset=True,
    mirror=lambda subset: subset.as_file(_write),
)
