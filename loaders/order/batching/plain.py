"""`batching=None`: each batch is the next rows."""

from collections.abc import Iterator
from functools import partial

from loaders.arrays.columns import Ints
from loaders.order.batching.spans import EvenSpans, rows_in
from loaders.order.indexes import group_index
from loaders.order.seams import Inputs, ShufflerFor


class PlainBatcher(EvenSpans):
    def __init__(self, rule: None, inputs: Inputs, shuffler_for: ShufflerFor) -> None:
        self.shuffler = shuffler_for(group_index(inputs.manifest, column=None))
        super().__init__(inputs, int(self.shuffler.sizes[0]), "rows")

    def rows(self, epoch: int, starts: Ints, counts: Ints) -> Iterator[tuple[Ints, None]]:
        return rows_in(starts, counts, partial(self.shuffler.positions, epoch))
