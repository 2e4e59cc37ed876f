"""Rows that an annotator can make nothing of. They get NULL and are counted, up to a limit.

The limit is on the whole dataset, and each result file keeps its own count. So the outcome is the
same for any batch size, any cut into shards, and a run that is resumed.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from loaders.errors import ShardcatError
from loaders.progress import log
from loaders.read.scan import Shard
from loaders.units import plural

REJECTED = "rejected"
"""The key of a shard's count, in its result's metadata and in `layout.extra`."""
SHARE = 0.01
_FEW = 5


class Rejected(Exception):
    """Raised for one row. Its text goes on from "Row 7 of FILE ", and ends with any remedy."""


class Results(dict[str, pa.Array]):
    """A batch's columns, with an account of the rows that hold NULL."""

    def __init__(self, columns: Mapping[str, pa.Array], reasons: dict[int, str], absent: int):
        super().__init__(columns)
        self.reasons = reasons
        """For each rejected row, by its number in the shard."""
        self.absent = absent
        """How many rows had no input. They are neither rejected nor good."""


class ShardCount:
    """What a worker keeps of one shard's `Results`."""

    def __init__(self) -> None:
        self._counts, self._first, self._absent = Counter[str](), dict[str, int](), 0

    def add(self, results: object) -> None:
        if isinstance(results, Results):
            self._absent += results.absent
            for row, reason in sorted(results.reasons.items()):
                self._counts[reason] += 1
                self._first.setdefault(reason, row)

    def extend(self, later: "ShardCount") -> None:
        self._counts.update(later._counts)
        self._first, self._absent = later._first | self._first, self._absent + later._absent

    def record(self) -> dict[str, Any]:
        """As JSON, with the first row of the commonest reason. Empty if all rows are good."""
        record: dict[str, Any] = {"absent": self._absent} if self._absent else {}
        for reason, alike in self._counts.most_common(1):
            record |= {"rows": self._counts.total(), "alike": alike}
            record |= {"row": self._first[reason], "reason": reason}
        return record


class Tally:
    """The rejected rows of a dataset. Without a `share`, a small dataset may have a few more."""

    def __init__(self, shards: Iterable[Shard], share: float | None) -> None:
        self._rows, self._share = sum(shard.good_rows for shard in shards), share
        self._rejected, self._alike, self._example = 0, 0, ""

    def add(self, shard: Shard, extra: Mapping[str, Any]) -> int:
        """Takes a result's `layout.extra`, and gives its rejected rows. Raises past the limit."""
        record = extra.get(REJECTED, {})
        self._rows -= record.get("absent", 0)
        self._rejected += (rejected := int(record.get("rows", 0)))
        if record.get("alike", 0) > self._alike:
            self._alike = record["alike"]
            self._example = f"Row {record['row']:,} of {shard.path} {record['reason']}"
        if self._rejected > self._limit():
            raise ShardcatError(
                f"Too many rows are rejected: {self._rejected:,} so far, of {self._rows:,}. "
                f"{self._example} To leave such rows NULL, allow their share with --max-rejected."
            )
        return rejected

    def warn(self) -> None:
        if self._rejected:
            log.warning(
                "Rejected %s of %s, and stored NULL there. %s",
                *(plural(self._rejected, "row"), f"{self._rows:,}", self._example),
            )

    def _limit(self) -> float:
        if self._share is not None:
            return round(self._share * self._rows, 6)
        return max(SHARE * self._rows, min(_FEW, self._rows // 2))
