"""The index that lets a shuffle keep stages and mixtures.

A stratum is the positions that share a stage, a component and a pass over that component. Listed
stratum by stratum, the positions form the column `@member`. Each position knows where its stratum
starts in that list (`@stratum`), how long it is (`@size`), and its own place there (`@rank`).
"""

from pathlib import Path

import numpy as np
import pyarrow as pa

from loaders import storage
from loaders.arrays.address import offset_in
from loaders.arrays.codes import Numbering, ranks_among_equals
from loaders.arrays.columns import Ints, groups
from loaders.errors import ShardcatError
from loaders.manifest.header import MEMBER, PASS, RANK, SIZE, STRATUM

KEYS = ("stage", "component")
_MOST_ROWS = (1 << 32) - 1


class StrataIndex:
    """A counting sort in two passes, so that memory does not grow with the rows."""

    def __init__(self) -> None:
        self._values = {key: Numbering() for key in KEYS}
        self._groups = Numbering()
        self._pass_sizes: list[Ints] = []
        self._rows = 0

    def reserve(self, batch: pa.RecordBatch) -> dict[str, pa.Array]:
        """The four columns for this batch, for now holding its groups and passes."""
        self._rows += batch.num_rows
        if self._rows > _MOST_ROWS:
            raise ShardcatError(
                f"A manifest with a stage or component column holds at most {_MOST_ROWS:,} rows. "
                "Write it as several manifests."
            )
        names, zeros = batch.schema.names, np.zeros(batch.num_rows, np.int64)
        stage, component = (self._values[k].add(batch[k]) if k in names else zeros for k in KEYS)
        group = self._groups.add(pa.array(stage << 32 | component))
        passes = batch[PASS].to_numpy() if PASS in names else zeros
        self._pass_sizes += [zeros[:0].copy()] * (len(self._groups) - len(self._pass_sizes))
        for code, places in groups(group):
            known = self._pass_sizes[code]
            sizes = np.bincount(passes[places], minlength=len(known))
            sizes[: len(known)] += known
            self._pass_sizes[code] = sizes
        columns = {STRATUM: group, RANK: passes, SIZE: zeros, MEMBER: zeros}
        return {name: pa.array(values.astype(np.uint32)) for name, values in columns.items()}

    def fill(self, path: Path) -> None:
        """Overwrite the reserved columns in the finished, unpublished file."""
        sizes = np.concatenate(self._pass_sizes)
        starts = np.cumsum(sizes) - sizes
        first_of_group = np.cumsum([0, *map(len, self._pass_sizes)])
        seen = np.zeros_like(sizes)
        content = storage.map_file(str(path))
        reader = pa.ipc.open_file(content)
        batches = [reader.get_batch(index) for index in range(reader.num_record_batches - 1)]
        words = np.memmap(path, np.uint32, "r+", shape=content.size // 4)

        def word_of(batch: pa.RecordBatch, name: str) -> int:
            return offset_in(content, batch[name].buffers()[1]) // 4

        first_rows = np.cumsum([0, *(batch.num_rows for batch in batches)])
        member_words = np.array([word_of(batch, MEMBER) for batch in batches]) - first_rows[:-1]
        for batch, first_row in zip(batches, first_rows.tolist(), strict=False):
            strata = first_of_group[batch[STRATUM].to_numpy()] + batch[RANK].to_numpy()
            ranks = seen[strata] + ranks_among_equals(strata)
            np.add.at(seen, strata, 1)
            for name, values in ((STRATUM, starts[strata]), (RANK, ranks), (SIZE, sizes[strata])):
                words[word_of(batch, name) :][: batch.num_rows] = values
            slots = starts[strata] + ranks
            homes = first_rows.searchsorted(slots, "right") - 1
            words[member_words[homes] + slots] = first_row + np.arange(batch.num_rows)
        words.flush()
