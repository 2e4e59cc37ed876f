"""Keep a log of replaced rows, and stop a run that has too many."""

import json
import logging
import os
from collections.abc import Sequence

import numpy as np

from loaders.errors import ShardcatError, UsageError, reason
from loaders.manifest.file import Manifest

_GRACE_ROWS = 16

log = logging.getLogger("shardcat")


class BadRows:
    def __init__(
        self, manifest: str, path: str | os.PathLike[str] | None, most_share: float
    ) -> None:
        if not isinstance(most_share, int | float) or not 0 <= most_share <= 1:
            raise UsageError(f"max_error_rate is {most_share!r}. Give a share from 0 to 1.")
        beside = f"{manifest}.bad.jsonl"
        writable = os.access(os.path.dirname(manifest), os.W_OK)
        self.path = os.path.abspath(path or (beside if writable else os.path.basename(beside)))
        if path and (os.path.isdir(self.path) or not os.path.isdir(os.path.dirname(self.path))):
            raise UsageError(f"error_log is {self.path}. Name a file in a folder that exists.")
        self._most_share = most_share
        self._seen: set[int] = set()
        self.replaced = 0

    def note(self, manifest: Manifest, bad: Sequence[tuple[int, str]], rows_so_far: int) -> None:
        if not self._seen:
            log.warning("%s It is replaced; all such rows are listed in %s.", bad[0][1], self.path)
        at, lines = manifest.locate(np.array([position for position, _ in bad])), []
        for sample, shard, row, (_, why) in zip(
            at.ids.tolist(), at.shards, at.rows.tolist(), bad, strict=True
        ):
            if sample not in self._seen:
                self._seen.add(sample)
                names = {
                    name: manifest.shards[name][shard].as_py() for name in ("dataset", "shard")
                }
                lines.append(
                    json.dumps({"sample_id": sample, **names, "row_idx": row, "error": why})
                )
        try:
            # One appending write, so that ranks can share the file.
            with open(self.path, "ab", buffering=0) as file:
                file.write("".join(f"{line}\n" for line in lines).encode())
        except OSError as error:
            raise ShardcatError(
                f"Cannot log bad rows to {self.path}: {reason(error)}. Pass another error_log."
            ) from error
        self.replaced += len(bad)
        grace = _GRACE_ROWS if self._most_share else 0
        if len(self._seen) > grace and self.replaced > grace + self._most_share * rows_so_far:
            raise ShardcatError(
                f"{self.replaced:,} of {rows_so_far:,} rows could not be read, which is past the "
                f"limit of {self._most_share:.1%}. {self.path} lists them: leave them out with "
                f"--with, or raise max_error_rate. The last one: {bad[-1][1]}"
            )
