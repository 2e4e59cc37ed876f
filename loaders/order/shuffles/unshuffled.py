"""`shuffle=False`: the manifest's order."""

from loaders.arrays.columns import Ints
from loaders.order.indexes import Groups, strata_index
from loaders.order.seams import Inputs


class Unshuffled:
    def __init__(self, rule: bool, inputs: Inputs, groups: Groups) -> None:
        self.sizes = groups.sizes
        self.strata = strata_index(inputs.manifest, groups.column)
        self._groups = groups

    def positions(self, epoch: int, places: Ints) -> Ints:
        return self._groups.members(places)
