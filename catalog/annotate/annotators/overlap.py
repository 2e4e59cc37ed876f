"""`--overlap`: how many of a text's word n-grams are also in a file, such as a benchmark."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from catalog.annotate.annotators.base import Annotator, BatchFunction, Flag, Scope
from catalog.annotate.text.column import text_column
from catalog.annotate.text.ngrams import ngrams_of
from catalog.jobs.progress import log
from catalog.query.attach import read_table, read_text
from loaders import formats, storage
from loaders.arrays.as_written import plain
from loaders.arrays.columns import Array, is_list, is_text
from loaders.errors import ShardcatError
from loaders.formats.compression import split_name
from loaders.storage.atomic import publish
from loaders.units import whole_number

_ROWS_AT_ONCE = 4096
_SIEVE_BITS = 24


class Overlap(Annotator):
    FLAGS = (
        Flag("overlap", "COL", "COL_overlap: this text's n-grams that are also in a file."),
        Flag("against", "FILE", "That file: text, JSON, Parquet or CSV.", is_path=True),
        Flag("ngram", "N", "Words in an n-gram.  [default: 13]", int, required=False),
    )

    def __init__(
        self, as_: str | None, overlap: str, against: str | os.PathLike[str], ngram: int = 13
    ) -> None:
        self._path, self._n = os.path.abspath(against), whole_number("--ngram", ngram)
        if not os.path.isfile(self._path):
            raise ShardcatError(f"There is no file {self._path} to compare with. Name one file.")
        self.name = self.prefix = as_ or f"{overlap}_overlap"
        file = f"{os.path.basename(self._path)} ({storage.stamp(self._path).hash})"
        self.identity = f"{ngram}-grams of {overlap} in {file}"
        self.inputs, self._column = [overlap], overlap

    def prepare(self, scope: Scope, folder: Path) -> None:
        self._known = folder / "ngrams.npy"
        if self._known.exists():
            return
        path, hashes = self._path, [np.zeros(0, np.uint64)]
        if split_name(path)[1] == ".txt":
            table = pa.table({"text": [read_text(path)]})
        else:
            table = read_table(path, formats.detect(path))
        can_match = np.zeros(table.num_rows, bool)
        for first in range(0, table.num_rows, _ROWS_AT_ONCE):
            for column in table.slice(first, _ROWS_AT_ONCE).columns:
                for texts, rows in _texts(plain(column.combine_chunks()), np.arange(len(column))):
                    found, owners = ngrams_of(texts, self._n)
                    hashes.append(found)
                    can_match[first + rows[owners]] = True
        if not can_match.any():
            raise ShardcatError(
                f"{path} has no text of {self._n} words or more, so nothing could overlap. "
                "Lower --ngram, or name another file."
            )
        if short := int((~can_match).sum()):
            log.warning(
                "%s of the %s rows of %s have no text of %s words, and cannot be found. "
                "A lower --ngram finds more.",
                *(f"{short:,}", f"{table.num_rows:,}", path, self._n),
            )
        with publish(self._known) as scratch, scratch.open("wb") as file:
            np.save(file, np.unique(np.concatenate(hashes)))

    def start(self) -> BatchFunction:
        known, sieve = np.load(self._known), np.zeros(1 << _SIEVE_BITS, bool)
        sieve[known >> (64 - _SIEVE_BITS)] = True  # It spares most n-grams the search.
        return partial(self._count, known, sieve)

    def _count(self, known: Array, sieve: Array, batch: pa.RecordBatch) -> pa.Array:
        hashes, owners = ngrams_of(text_column(batch, self._column), self._n)
        at = np.flatnonzero(sieve[hashes >> (64 - _SIEVE_BITS)])
        hits = at[known.take(known.searchsorted(hashes[at]), mode="clip") == hashes[at]]
        return pa.array(np.bincount(owners[hits], minlength=len(batch)))


def _texts(values: pa.Array, rows: Array) -> Iterator[tuple[pa.Array, Array]]:
    """All the text in a column, however nested, with the row that each is from."""
    if is_text(values.type):
        yield values, rows
    elif is_list(values.type):
        yield from _texts(values.flatten(), np.repeat(rows, values.value_lengths().fill_null(0)))
    elif pa.types.is_struct(values.type):
        for field in values.flatten():
            yield from _texts(field, rows)
