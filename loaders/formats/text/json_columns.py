"""Parse a block of JSON lines in Arrow, which needs no Python for a row and releases the GIL.

The plain parser defines what a block means. So Arrow is told the types that an earlier block had,
and its result is used only where the plain parser is sure to give the same.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from loaders.formats.text.lines import Lines

_EXACT = 2.0**53
_LARGEST_BLOCK = 2**31 - 1


def columns_like(types: Mapping[str, pa.DataType], lines: Lines) -> dict[str, pa.Array] | None:
    """The columns, if each line is an object that has only these keys and types."""
    if not isinstance(block := lines.source, bytes) or len(block) >= _LARGEST_BLOCK:
        return None
    # With these, no object can go on to the next line. The count shows that no line has two.
    data, starts = np.frombuffer(block, np.uint8), lines.offsets - lines.origin
    if (data[starts] != ord("{")).any() or (data[starts + lines.lengths - 1] != ord("}")).any():
        return None
    try:
        schema = pa.schema({name: _as_parsed(kind) for name, kind in types.items()})
        table = pyarrow.json.read_json(
            pa.BufferReader(block),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
            pyarrow.json.ParseOptions(schema, unexpected_field_behavior="error"),
        )
        table.validate(full=True)  # The parser does not check UTF-8.
        found = {name: _as_plain(table[name], kind) for name, kind in types.items()}
    except (pa.ArrowException, UnicodeError):
        return None
    are_sure = all(array.type == pa.null() or _is_sure(array) for array in found.values())
    return found if are_sure and len(table) == len(lines) else None


def _as_parsed(kind: pa.DataType) -> pa.DataType:
    """The parser makes no large lists."""
    if pa.types.is_large_list(kind):
        return pa.list_(_as_parsed(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _as_parsed(field.type) for field in kind})
    return kind


def _as_plain(column: pa.ChunkedArray, kind: pa.DataType) -> pa.Array:
    if column.null_count == len(column):
        return pa.nulls(len(column))
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return array if array.type == kind else array.cast(kind)


def _is_sure(array: pa.Array) -> bool:
    """Whether the values alone would have led to this type, and were read as Python reads them."""
    kind = array.type
    if array.null_count == len(array):
        return bool(kind == pa.null())
    if pa.types.is_large_list(kind):
        return _is_sure(array.flatten())
    if pa.types.is_struct(kind):
        children = array.flatten()
        return all(map(_is_sure, children)) and any(c.type != pa.null() for c in children)
    if kind == pa.float64():
        # Whole numbers may have been integers, of which large ones and -0 are not these floats.
        values = pc.drop_null(array).to_numpy()
        are_exact = (np.abs(values) < _EXACT).all() and not np.signbit(values[values == 0]).any()
        return bool(are_exact and (values != np.floor(values)).any())
    return kind in (pa.large_string(), pa.int64(), pa.bool_())
