"""A batch's column as text, or an error."""

import re

import pyarrow as pa

from loaders.arrays.as_written import is_plain
from loaders.arrays.columns import is_text
from loaders.errors import ShardcatError

_SURROGATE = re.compile("[\ud800-\udfff]")


def texts_in(batch: pa.RecordBatch, column: str) -> list[str | None]:
    texts: list[str | None] = batch[column].to_pylist()
    if set(map(type, texts)) - {str, type(None)}:
        raise ShardcatError(
            f"{column!r} is {batch[column].type}, and not text. Name a column of text."
        )
    # Only JSON can hold half a surrogate pair, and it then comes in a type of its own.
    return texts if is_plain(batch[column].type) else [text and mended(text) for text in texts]


def mended(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)


def text_column(batch: pa.RecordBatch, column: str) -> pa.Array:
    values = batch[column]
    return (values if is_text(values.type) else pa.array(texts_in(batch, column))).cast(
        pa.large_string()
    )
