"""From a column of pictures or clips to each row's bytes, wherever those are."""

from collections.abc import Callable
from enum import Enum
from typing import TypeVar

import pyarrow as pa

from loaders.errors import RowError, ShardcatError, raise_if_machine
from loaders.threads import ordered_map

T = TypeVar("T")


class Lack(Enum):
    """Why a row has no result."""

    NOTHING = "it has no content"
    BROKEN = "its file is missing, or does not decode"


def map_contents(
    use: Callable[[bytes], T], batch: pa.RecordBatch, column: str, unfit: str, threads: int = 0
) -> list[T | Lack]:
    """`use` raises RowError for broken content. `unfit` is the error for other kinds of value."""
    # Here, since Pillow would slow the start of every command.
    from loaders.media.images import content_of

    folder = batch.schema.metadata[b"folder"].decode()

    def result(value: pa.Scalar) -> T | Lack:
        try:
            content = content_of(value.as_py(), lambda _: folder, 0)
            if not isinstance(content, bytes | None):
                raise ShardcatError(unfit)
            return Lack.NOTHING if content is None else use(content)
        except RowError as error:
            raise_if_machine(error, repr(column))
            return Lack.BROKEN

    return list(ordered_map(result, batch[column], threads))
