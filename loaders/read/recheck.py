"""Look again at files in use, so that one rewritten under its map is refused."""

import time

import numpy as np

from loaders.arrays.columns import Ints
from loaders.read.source import Context

RECHECK_SECONDS = 1.0


class Recheck:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._fresh = np.zeros(context.files.table.num_rows, bool)
        self._expires = 0.0

    def check(self, files: Ints) -> None:
        if time.monotonic() > self._expires:
            self._fresh[:] = False
            self._expires = time.monotonic() + RECHECK_SECONDS
        fresh = self._fresh[files]
        if not fresh.all():
            for index in np.unique(files[~fresh]).tolist():
                self._context.files.entry(index).check(self._context.cache)
                self._fresh[index] = True
