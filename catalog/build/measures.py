"""What an index needs to know of some values of a field, and can keep in place of payload."""

from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from catalog.db import types
from loaders.arrays.columns import is_list
from loaders.arrays.json_text import JSON, parsed
from loaders.arrays.widen import MARKERS, TEXT, has_big_integers, without_markers
from loaders.media.sniff import are_images, may_be_image

_LONGEST_MARKER = max(map(len, MARKERS))
_FEW_ROWS = 128


class Measures:
    """Each is taken when it is first asked for, or by `without_values`."""

    def __init__(self, array: pa.Array, size: int = 0) -> None:
        """`size` is that of values that were not fetched."""
        self._array, self._size = array, size

    def without_values(self) -> "Measures":
        for name, member in vars(Measures).items():
            if isinstance(member, cached_property):
                getattr(self, name)
        del self._array
        return self

    @cached_property
    def size(self) -> int:
        array = self._array
        if self._size or array.null_count == len(array):
            return self._size
        try:
            return int(array.nbytes)
        except pa.ArrowException:  # Not every layout can say how much of its buffers it uses.
            return int(array.get_total_buffer_size())

    @cached_property
    def type(self) -> pa.DataType:
        """As the catalog records it for payload."""
        return JSON if self._array.type == JSON else types.index_type(self._array.type) or TEXT

    @cached_property
    def lengths(self) -> pa.Array:
        array = self._array
        return _json_lengths(array) if array.type == JSON else types.lengths(array)

    @cached_property
    def are_images(self) -> bool | None:
        """None if these values cannot tell."""
        return are_images(_first_values(self._array)) if may_be_image(self._array.type) else None

    @cached_property
    def are_markers(self) -> bool:
        """Whether all are text such as `n/a`."""
        texts = self._array
        if texts.type != TEXT or (len(texts) and (texts[0].as_py() or "") not in MARKERS):
            return False
        are_short = (pc.max(pc.binary_length(texts)).as_py() or 0) <= _LONGEST_MARKER
        return are_short and without_markers(texts).null_count == len(texts)

    @cached_property
    def has_big_integers(self) -> bool:
        """Python gets through a few values before Arrow has started."""
        if len(array := self._array) > _FEW_ROWS or array.type != pa.int64():
            return has_big_integers(array)
        return any(abs(value) > 2**53 for value in array.to_pylist() if value)


def _json_lengths(array: pa.Array) -> pa.Array:
    """A list has as many items as it would in a plain type. Anything else counts its text."""
    pairs = zip(array.storage.to_pylist(), types.lengths(array).to_pylist(), strict=True)
    counts = [len(parsed(text)) if text and text[0] == "[" else size for text, size in pairs]
    return pa.array(counts, pa.int64())


def _first_values(array: pa.Array) -> list[Any]:
    """A few that are neither null nor empty. Not every layout can be filtered."""
    filled = array.is_valid()
    if is_list(array.type):
        filled = pc.greater(pc.list_value_length(array), 0)
    return [array[at].as_py() for at in pc.indices_nonzero(filled)[:8].to_pylist()]
