"""64 bits for each value of a column, whatever batch the value is in."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from loaders.arrays.as_written import is_plain
from loaders.arrays.columns import is_bytes, is_text
from loaders.order.permutation import Keys, key_from, scramble

_NULL = np.uint64(key_from("null"))
_ROWS_AT_ONCE = 512
_encode = msgspec.msgpack.Encoder(enc_hook=repr).encode


def row_digests(values: pa.Array) -> Keys:
    if values.null_count == len(values):
        return np.full(len(values), _NULL)
    if pa.types.is_dictionary(values.type):
        return row_digests(values.dictionary_decode())
    digests = _of_values(values)
    if values.null_count:
        digests[values.is_null().to_numpy(zero_copy_only=False)] = _NULL
    return digests


def _of_values(values: pa.Array) -> Keys:
    """What it gives for a null is arbitrary."""
    kind = values.type
    if is_text(kind) or is_bytes(kind):
        contents = values.cast(pa.large_binary())
        contents = contents.fill_null(b"") if contents.null_count else contents
        return _hashed(_each(contents), kind="text" * is_text(kind))
    if pa.types.is_boolean(kind):
        return _salted(values.fill_null(False).to_numpy(zero_copy_only=False), kind)
    if pa.types.is_primitive(kind) and kind.byte_width <= 8:
        return _salted(_bits(values), kind)
    is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    if is_list and _is_flat(kind.value_type):
        return _of_lists(values)
    # JSON's Arrow type depends on the rest of its batch, and its Python values do not.
    return _hashed(map(_packed, values.to_pylist()), kind="value")


def _is_flat(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return _is_flat(kind.value_type)
    return is_plain(kind) and not pa.types.is_nested(kind)


def _of_lists(lists: pa.Array) -> Keys:
    items, lengths = lists.flatten(), lists.value_lengths().fill_null(0).to_numpy()
    content = row_digests(items)
    offsets = np.append(0, np.cumsum(lengths, dtype=np.int64)) * content.itemsize
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(content)]
    rows = pa.Array.from_buffers(pa.large_binary(), len(lists), buffers)
    return _hashed(_each(rows), kind="list")


def _each(contents: pa.Array) -> Iterable[bytes]:
    """Copies, made a few at a time so that they are hashed while in the processor's cache."""
    pieces = (contents[at : at + _ROWS_AT_ONCE] for at in range(0, len(contents), _ROWS_AT_ONCE))
    return chain.from_iterable(piece.to_numpy(zero_copy_only=False) for piece in pieces)


def _bits(values: pa.Array) -> Any:
    whole = np.frombuffer(
        values.buffers()[1], f"u{values.type.byte_width}", values.offset + len(values)
    )
    return whole[values.offset :]


def _hashed(contents: Iterable[bytes], kind: str) -> Keys:
    return _salted(np.fromiter(map(xxhash.xxh3_64_intdigest, contents), np.uint64), kind)


def _salted(numbers: Any, kind: object) -> Keys:
    return scramble(numbers.astype(np.uint64) + np.uint64(key_from(str(kind))))


def _packed(value: object) -> bytes:
    try:
        return _encode(value)
    except (UnicodeError, OverflowError):  # Half a surrogate pair, or a huge integer.
        return ascii(value).encode()
