"""Parsed values as Arrow arrays."""

from typing import Any

import numpy as np
import pyarrow as pa

from loaders.arrays.widen import from_python


def to_arrow(values: list[Any]) -> pa.Array:
    """Parsed values, which may be numpy arrays, as Arrow."""
    if arrays := [value for value in values if isinstance(value, np.ndarray)]:
        alike = all(a.ndim == 1 and a.dtype == arrays[0].dtype and a.dtype.isnative for a in arrays)
        if alike and arrays[0].dtype.kind in "biuf":
            return pa.array(values)
        values = [value.tolist() if isinstance(value, np.ndarray) else value for value in values]
    return from_python(values)
