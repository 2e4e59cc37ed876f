"""`--embed`: a Hugging Face model's vector for each text or picture."""

import os
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import pyarrow as pa

from catalog.annotate.annotators._contents import Lack, map_contents
from catalog.annotate.annotators.base import Annotator, BatchFunction
from catalog.annotate.sources.model_files import fetch_model, model_files
from catalog.annotate.text.column import texts_in
from catalog.jobs.cluster import Cluster
from catalog.options import COLUMN, PATH, Option
from loaders.arrays.columns import Array
from loaders.errors import ShardcatError
from loaders.settings import cores

if TYPE_CHECKING:
    from catalog.annotate.embedding.model import Embedder


@dataclass
class Embed(Annotator):
    embed: Annotated[
        str,
        Option(
            COLUMN,
            "An embedding of each of these texts or pictures, as COL_embedding, on a GPU if there "
            "is one. Needs transformers.",
        ),
    ]
    model: Annotated[str, Option(PATH, "For --embed: a Hugging Face model, or its folder.", "NAME")]

    NULL_WARNING = "%s had no text, or no picture that decodes. Their embedding is NULL."

    def __post_init__(self) -> None:
        self.name = self.prefix = self.as_ or f"{self.embed}_embedding"
        self.identity, self.inputs = f"embedding of {self.embed} by {self.model}", [self.embed]
        self._source = os.path.abspath(self.model) if os.path.isdir(self.model) else self.model
        self._threads, self._may_use_gpu = 1, True

    def fetch(self) -> None:
        fetch_model(self._source)

    def sources(self) -> dict[str, str]:
        return model_files(self._source)

    def workers_for(self, asked: Cluster | int | None) -> Cluster | int | None:
        """One by default: a GPU has room for few models, and torch can use all cores for one."""
        if isinstance(asked, Cluster):
            self._may_use_gpu = asked.gpus > 0  # Ray would run a task for each core on it.
            return asked
        self._threads = max(cores() // (asked or 1), 1)
        return asked or 1

    def start(self) -> BatchFunction:
        # Here, since torch would slow the start of every command.
        import torch

        from catalog.annotate.embedding.model import Embedder

        torch.set_num_threads(min(torch.get_num_threads(), self._threads))
        device = "cuda" if self._may_use_gpu and torch.cuda.is_available() else "cpu"
        return partial(self._embeddings, Embedder(self._source, device))

    def _embeddings(self, model: "Embedder", batch: pa.RecordBatch) -> pa.Array:
        values = batch[self.embed].to_pylist()
        is_text = any(isinstance(value, str) for value in values)
        if all(value is None for value in values):
            return pa.nulls(len(batch))
        if not (model.takes_text if is_text else model.takes_pictures):
            hint = " If it names files, build with --files." * model.takes_pictures
            raise ShardcatError(
                f"{self.embed!r} {'is' if is_text else 'is not'} text, so {self.model} cannot "
                f"embed it. Choose another column or --model.{hint}"
            )
        given: list[Any]
        if is_text:
            given = [t if t and not t.isspace() else None for t in texts_in(batch, self.embed)]
        else:
            given = self._pictures(model, batch, values)
        if not (present := [item for item in given if item is not None]):
            return pa.nulls(len(batch))
        vectors = model.texts(present) if is_text else model.pictures(present)
        return _lists(vectors, np.array([item is not None for item in given]))

    def _pictures(self, model: "Embedder", batch: pa.RecordBatch, values: list[Any]) -> list[Any]:
        """Each one is shrunk as soon as it is decoded, so that memory holds few at full size."""
        from loaders.media.images import decode_with_pillow
        from loaders.media.pillow import prepare_pillow

        unfit = (
            f"{self.embed!r} does not hold one text or one encoded picture per row. "
            "Make such a column with --sql."
        )
        if any(
            isinstance(value, dict) and not value.keys() & {"bytes", "path"} for value in values
        ):
            raise ShardcatError(unfit)
        prepare_pillow()
        prepare, threads = model.prepare, self._threads if self._threads > 1 else 0
        found = map_contents(
            lambda data: prepare(decode_with_pillow(data)), batch, self.embed, unfit, threads
        )
        return [None if isinstance(picture, Lack) else picture for picture in found]


def _lists(vectors: Array, is_present: Array) -> pa.Array:
    offsets = np.append(0, np.cumsum(is_present)) * vectors.shape[1]
    return pa.LargeListArray.from_arrays(offsets, vectors.ravel(), mask=pa.array(~is_present))
