"""What `--image-info` and `--media-info` share: `COL_valid`, NULL where a row has nothing."""

from collections.abc import Iterable
from typing import ClassVar

import pyarrow as pa

from catalog.annotate.annotators._contents import Lack
from catalog.annotate.annotators.base import Annotator
from catalog.db.records import Call
from catalog.query.recipe import DEFINED_BY


class GivesVerdicts(Annotator):
    DEFINITION: ClassVar[int] = 2

    def continues(self, before: Call) -> bool:
        """It takes on the definition of the results that stay, so that none need be redone."""
        definition = before.get(DEFINED_BY, 1)
        self.DEFINITION = min(definition, type(self).DEFINITION)  # type: ignore[misc]
        return super().continues(before)

    def verdicts(self, results: Iterable[object]) -> pa.Array:
        """`COL_valid`, from what `map_contents` gave. An empty result is not valid."""
        lacks = {Lack.BROKEN: False, Lack.NOTHING: False if self.DEFINITION == 1 else None}
        return pa.array([lacks[r] if isinstance(r, Lack) else bool(r) for r in results], pa.bool_())
