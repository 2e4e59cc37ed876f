"""Which values SQL can hold, which are small enough to be worth it, and how long the rest are."""

import pyarrow as pa
import pyarrow.compute as pc

from loaders.arrays.columns import is_bytes, is_list, is_number, is_text
from loaders.arrays.widen import TEXT, conform, fit_for_struct
from loaders.formats.base import MEAN_BINARY_BYTES

_MEAN_BYTES = 256
_MEAN_ITEMS = 32
TOKEN_LISTS = ("tokens", "input_ids", "token_ids", "attention_mask")


def index_type(kind: pa.DataType, nested: bool = False) -> pa.DataType | None:
    """The type under which values are indexed, or None if DuckDB cannot be trusted with them."""
    if isinstance(kind, pa.BaseExtensionType):
        return index_type(kind.storage_type, nested)
    if pa.types.is_dictionary(kind):
        flat = not nested and not pa.types.is_nested(kind.value_type)
        return index_type(kind.value_type) if flat else None
    if is_number(kind) or pa.types.is_boolean(kind) or pa.types.is_null(kind):
        return pa.float32() if kind == pa.float16() else kind
    if is_text(kind) or is_bytes(kind):
        return TEXT if is_text(kind) else pa.large_binary()
    if pa.types.is_decimal(kind):
        fits = kind.bit_width <= 128 and 0 <= kind.scale <= kind.precision
        return pa.decimal128(kind.precision, kind.scale) if fits else None
    if is_list(kind):
        item = index_type(kind.value_type, True)
        return None if item is None else pa.large_list(item)
    if pa.types.is_struct(kind):
        fields = {field.name: index_type(field.type, True) for field in kind}
        fits = fit_for_struct(kind.names) and all(item is not None for item in fields.values())
        return pa.struct(fields) if fits else None
    if pa.types.is_timestamp(kind):
        exact = kind.unit == "ns" and not kind.tz
        return kind if exact else pa.timestamp("us", kind.tz and "UTC")
    for test, canonical in _TIMES:
        if test(kind):
            return canonical
    return None


_TIMES = (
    (pa.types.is_date, pa.date32()),
    (pa.types.is_time, pa.time64("us")),
    (pa.types.is_duration, pa.duration("us")),
)


def indexable(array: pa.Array) -> pa.Array | None:
    """The values under their `index_type`, unless that would change one."""
    kind = index_type(array.type)
    if kind is None:
        return None
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if isinstance(array, pa.DictionaryArray):  # Arrow cannot cast one of string views.
        words = indexable(array.dictionary)
        return None if words is None else words.take(array.indices)
    try:
        if isinstance(array.type, pa.ListViewType | pa.LargeListViewType):
            return conform(array, kind)
        return array.cast(kind)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError):
        return None


def is_blank(array: pa.Array) -> bool:
    """Nothing but nulls, NaN, and empty text or lists, which say nothing of what is to come."""
    if array.null_count == len(array):
        return True
    if pa.types.is_floating(array.type):
        return bool(pc.all(pc.is_nan(array)).as_py())
    return (is_list(array.type) or array.type == TEXT) and not pc.max(lengths(array)).as_py()


def is_large(array: pa.Array, name: str) -> bool:
    """Whether values like these are payload. `array` is `indexable` and not blank."""
    array = array.drop_null()
    present = len(array)
    if is_list(array.type):
        numbers = is_number(array.type.value_type)
        if (numbers and name in TOKEN_LISTS) or len(array.flatten()) > _MEAN_ITEMS * present:
            return True
        if numbers:
            return False
    most = MEAN_BINARY_BYTES if is_bytes(array.type) else _MEAN_BYTES
    return bool(array.nbytes - 8 * present > most * present)


def lengths(array: pa.Array) -> pa.Array:
    """Bytes of text, binary or an image; items of a list or map; null for anything else."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    kind = array.type
    if pa.types.is_dictionary(kind):
        return lengths(array.dictionary).take(array.indices)
    if pa.types.is_struct(kind) and kind.names.count("bytes") == 1:
        return lengths(pc.struct_field(array, "bytes"))
    if kind in (pa.string_view(), pa.binary_view()):
        return lengths(array.cast(pa.large_binary()))
    if is_text(kind) or is_bytes(kind):
        return pc.binary_length(array).cast(pa.int64())
    if is_list(kind):
        return pc.list_value_length(array).cast(pa.int64())
    if pa.types.is_map(kind):
        counts = pc.subtract(array.offsets[1:], array.offsets[:-1]).cast(pa.int64())
        return pc.if_else(array.is_null(), None, counts)
    return pa.nulls(len(array), pa.int64())
