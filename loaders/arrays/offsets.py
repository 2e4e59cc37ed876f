"""Whether an Arrow array's offsets stay within its buffers. pyarrow follows them unchecked."""

import numpy as np
import pyarrow as pa

_AS_BYTES = {
    pa.string(): pa.binary(),
    pa.large_string(): pa.large_binary(),
    pa.string_view(): pa.binary_view(),
}


def are_sound(array: pa.Array) -> bool:
    """Unlike a full validation, this reads no text and refuses no odd value."""
    try:
        array.validate()
        return not len(array) or _are_sound(array)
    except pa.ArrowException:
        return False


def _are_sound(array: pa.Array) -> bool:
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return are_sound(array.storage)
    if pa.types.is_struct(kind):
        return all(are_sound(array.field(at)) for at in range(kind.num_fields))
    if pa.types.is_fixed_size_list(kind):
        size = kind.list_size
        return are_sound(array.values.slice(array.offset * size, len(array) * size))
    if pa.types.is_dictionary(kind):
        indices = array.indices.drop_null().to_numpy()
        return bool(((indices >= 0) & (indices < len(array.dictionary))).all()) and are_sound(
            array.dictionary
        )
    if isinstance(kind, pa.ListType | pa.LargeListType):
        offsets = array.offsets.to_numpy()
        if (np.diff(offsets) < 0).any() or offsets.min() < 0:
            return False
        return are_sound(array.values.slice(offsets[0], offsets[-1] - offsets[0]))
    if not (pa.types.is_primitive(kind) or pa.types.is_decimal(kind)):
        (array.view(_AS_BYTES[kind]) if kind in _AS_BYTES else array).validate(full=True)
    return True
