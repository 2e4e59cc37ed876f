"""`--clusters`: each embedding's nearest centre, by k-means over the dataset."""

from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from catalog.annotate.annotators.base import Annotator, BatchFunction, Flag, Scope
from catalog.annotate.vectors import NO_VECTOR, Vectors, load_faiss, unit_vectors
from loaders.arrays.columns import Array
from loaders.errors import ShardcatError
from loaders.storage.atomic import publish
from loaders.units import whole_number

K = Flag("k", "N", "How many clusters, or neighbors for each row.", int)


class Clusters(Annotator):
    FLAGS = (Flag("clusters", "COL", "COL_cluster, by k-means over these embeddings."), K)
    NULL_WARNING = f"{NO_VECTOR}. Their cluster is NULL."

    def __init__(self, as_: str | None, clusters: str, k: int) -> None:
        self.name = self.prefix = as_ or f"{clusters}_cluster"
        self.identity, self.inputs = f"{k} clusters of {clusters}", [clusters]
        self._column, self._k = clusters, whole_number("--k", k)

    def prepare(self, scope: Scope, folder: Path) -> None:
        """Shards that come later go to the same centres, so that no row changes its cluster."""
        self._centres = folder / "centres.npy"
        if self._centres.exists():
            return
        load_faiss()
        if len((vectors := Vectors.of(scope.shards, self._column)).ids) < self._k:
            raise ShardcatError(
                f"--k is {self._k:,}, but only {len(vectors.ids):,} rows have an embedding. "
                "Lower it."
            )
        with publish(self._centres) as scratch, scratch.open("wb") as file:
            np.save(file, vectors.centres(self._k))

    def start(self) -> BatchFunction:
        return partial(self._nearest, np.load(self._centres))

    def _nearest(self, centres: Array, batch: pa.RecordBatch) -> pa.Array:
        rows, vectors = unit_vectors(batch, self._column, centres.shape[1])
        found = np.full(len(batch), -1, np.int32)
        found[rows] = (vectors @ centres.T).argmax(axis=1)
        return pa.array(found, mask=found < 0)
