"""Named vectors of any lengths as one record batch, and back without a copy."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from loaders.arrays.columns import Array


def as_batch(arrays: Mapping[str, Array | Sequence[float]]) -> pa.RecordBatch:
    return pa.record_batch(
        {name: pa.LargeListArray.from_arrays([0, len(a)], a) for name, a in arrays.items()}
    )


def as_arrays(batch: pa.RecordBatch) -> dict[str, Array]:
    return {name: batch[name].values.to_numpy() for name in batch.schema.names}
