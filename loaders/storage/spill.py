"""Arrays that may be too long for memory."""

import os
import tempfile

import numpy as np
from numpy.typing import DTypeLike

from loaders.arrays.columns import Array
from loaders.storage.scratch import CacheFolder, scratch_folder

_MOST_IN_MEMORY = 16 << 20


def long_array(length: int, dtype: DTypeLike) -> Array:
    """An array to fill. A large one lies in a nameless scratch file, which goes when it does."""
    size = length * np.dtype(dtype).itemsize
    if size <= _MOST_IN_MEMORY:
        return np.empty(length, dtype)
    try:
        with tempfile.TemporaryFile(dir=scratch_folder()) as file:
            # A write through a map that finds the disk full would kill the process.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            return np.asarray(np.memmap(file, dtype, "r+", shape=length))
    except OSError as error:
        raise CacheFolder().unusable(error) from error


def long_zeros(length: int, dtype: DTypeLike) -> Array:
    (array := long_array(length, dtype))[:] = 0
    return array
