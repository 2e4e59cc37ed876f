"""What a scan notes of tensors besides their lengths: the other axes, to know if they stack."""

from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from loaders.arrays.columns import AXIS, is_list
from loaders.formats.base import File

SHAPES = "shapes"
"""In a layout's `extra`: by field, the sizes of the axes after the first, or None if they vary."""


def note_shapes(file: File, field: str, shapes: Iterable[Sequence[int]]) -> None:
    """`shapes` are those of some rows."""
    for inner in {tuple(shape[1:]) for shape in shapes}:
        noted = file.layout.extra.setdefault(SHAPES, {})
        noted[field] = list(inner) if noted.get(field, list(inner)) == list(inner) else None


def note_tensors(file: File, shapes: Mapping[str, Iterable[Sequence[int]]]) -> None:
    for name, some in shapes.items():
        note_shapes(file, name, some)


def tensor_shapes(columns: Mapping[str, pa.Array]) -> dict[str, list[Sequence[int]]]:
    """For those of the Arrow columns whose rows come as tensors of several axes."""
    shapes: dict[str, list[Sequence[int]]] = {}
    for name, array in columns.items():
        kind = array.type
        if isinstance(kind, pa.FixedShapeTensorType):
            shapes[name] = [kind.shape]
        elif is_list(kind) and is_list(kind.value_type) and _is_tensor(kind):
            least, most = [0], [0]
            while is_list((array := array.flatten()).type) and len(array):
                low, high = pc.min_max(pc.list_value_length(array)).as_py().values()
                least.append(low)
                most.append(high)
            shapes[name] = [least, most] if len(array) else []
    return shapes


def _is_tensor(kind: pa.DataType) -> bool:
    return bool(pa.types.is_fixed_size_list(kind) or kind.value_field.name == AXIS)
