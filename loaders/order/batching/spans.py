"""What batchers share: cutting units into global batches of one size, and spans into rows."""

from collections.abc import Callable, Iterator
from itertools import repeat

import numpy as np

from loaders.arrays.columns import Ints
from loaders.errors import UsageError
from loaders.order.seams import Inputs


def batch_counts(inputs: Inputs, sizes: Ints, unit: str) -> tuple[Ints, int]:
    """How many global batches groups of these sizes make, and the size of the smallest batch."""
    size = inputs.global_batch_size
    if not inputs.drop_last:
        return -(-sizes // size), int(((sizes - 1) % size).min()) + 1
    if sizes.max() < size:
        raise UsageError(
            f"{inputs.manifest.path} has {sizes.max():,} {unit}, too few for a global batch of "
            f"{size:,} with drop_last. Lower batch_size, or pass drop_last=False."
        )
    return sizes // size, size


class EvenSpans:
    """`Batcher.spans` where each step takes the next `global_batch_size` of `total` units."""

    def __init__(self, inputs: Inputs, total: int, unit: str) -> None:
        counts, self.smallest_batch = batch_counts(inputs, np.array([total]), unit)
        self.steps, self._size = int(counts[0]), inputs.global_batch_size
        self.units = min(total, self.steps * self._size)
        """Those that drop_last keeps."""

    def __call__(self, epoch: int, steps: Ints) -> tuple[Ints, Ints, Ints]:
        starts = steps * self._size
        return starts, np.minimum(self._size, self.units - starts), 0 * steps


def ranges(starts: Ints, counts: Ints) -> Ints:
    """So many numbers from each start, end to end."""
    ends = np.cumsum(counts)
    numbers: Ints = np.arange(ends[-1]) + np.repeat(starts - (ends - counts), counts)
    return numbers


def rows_in(
    starts: Ints, counts: Ints, positions: Callable[[Ints], Ints]
) -> Iterator[tuple[Ints, None]]:
    """`Batcher.rows` where a unit is a row. `positions` is called once, on all spans' places."""
    ends = np.cumsum(counts)
    found = positions(ranges(starts, counts))
    slices = map(slice, (ends - counts).tolist(), ends.tolist())
    return zip(map(found.__getitem__, slices), repeat(None))
