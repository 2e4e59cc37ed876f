"""Read a few rows as a loader reads them, past the cache, and make cards of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pyarrow.compute as pc

from catalog.cards.card import Card, Known
from catalog.cards.style import Style
from catalog.cards.tokens import Tokenizers
from loaders.arrays.columns import Ints, groups, is_list
from loaders.errors import ShardcatError, raise_if_machine
from loaders.manifest.file import Manifest
from loaders.media.masks import is_mask
from loaders.read.manifest_reader import ManifestReader
from loaders.read.options import ReadOptions
from loaders.read.references import plain_rows
from loaders.storage.staged import UNCACHED
from loaders.threads import ordered_map

Row: TypeAlias = dict[str, Any]

_THREADS = 4


@dataclass(frozen=True)
class Rows:
    """Those of a manifest."""

    manifest: Manifest
    tokenizers: Tokenizers = field(default_factory=dict)
    other_tokenizer: str | None = None
    """For the ids that `tokenizers` lacks."""

    def read(self, positions: Ints, options: ReadOptions) -> Iterator[tuple[int, Row | str]]:
        """Each index of `positions` with its row or with why it has none, soonest first."""
        reader = ManifestReader(self.manifest, options)
        for found in ordered_map(
            lambda places: list(_read(reader, positions, places)), self._apart(positions), _THREADS
        ):
            yield from found

    def cards(
        self, positions: Ints, styles: Sequence[Style], options: ReadOptions | None = None
    ) -> Iterator[tuple[int, Card]]:
        """Each index of `positions` with its card, soonest first."""

        def card(found: tuple[int, Row | str]) -> tuple[int, Card]:
            at, row = found
            return at, self.card(int(positions[at]), row, styles[at])

        rows = self.read(positions, options or ReadOptions(self._brief_columns()))
        return ordered_map(card, rows, _THREADS, ahead=_THREADS)

    def card(
        self, position: int, row: Row | str, style: Style, originals: dict[str, str] | None = None
    ) -> Card:
        shard, dataset, number = self.place(position)
        card = Card(shard, f"{dataset} · row {number:,}", style)
        if isinstance(row, str):
            card.problems.append(row)
            return card
        datasets = self.manifest.header.datasets
        known = Known(
            {c.name for each in datasets for c in each.columns if c.kind == "image"},
            lambda column: self.tokenizer(dataset, column),
            originals or {},
        )
        refs = self.manifest.header.refs
        stored = {c.name for each in datasets if each.name == dataset for c in each.columns}
        # Another dataset's columns are None in this row.
        own = (n for n, v in row.items() if v is not None or n in (*stored, *self.manifest.carried))
        card.add_row({n: row[n] for n in own if n not in (*refs, "sample_id")}, known)
        for ref in refs:
            for other in value if isinstance(value := row.get(ref), list) else [value]:
                if isinstance(other, dict):
                    card.referenced.append(inner := Card("", ref, style))
                    values = {n: v for n, v in other.items() if n != "sample_id" and v is not None}
                    inner.add_row(values, known)
        return card

    def place(self, position: int) -> tuple[str, str, int]:
        """A row's shard, its dataset, and its number in the shard."""
        at = self.manifest.locate(np.array([position]))
        (shard,) = self.manifest.shards.take(at.shards).to_pylist()
        return shard["shard"], shard["dataset"], int(at.rows[0])

    def tokenizer(self, dataset: str, column: str) -> str | None:
        return self.tokenizers.get((dataset, column), self.other_tokenizer)

    @property
    def columns(self) -> list[str] | None:
        """All that its rows have. None if only the shards can tell."""
        datasets = self.manifest.selected_datasets.values()
        if any(dataset.unscanned for dataset in datasets):
            return None
        stored = (column.name for dataset in datasets for column in dataset.columns)
        return list(dict.fromkeys([*stored, *self.manifest.carried]))

    def _brief_columns(self) -> tuple[str, ...] | None:
        """Drawing a mask for each of a picture's objects takes longer than all the rest."""
        stored = (c for dataset in self.manifest.header.datasets for c in dataset.columns)
        slow = {
            c.name
            for c in stored
            if is_mask(c.name) and c.kind == "image" and is_list(c.arrow_type)
        }
        names = self.columns
        return tuple(name for name in names if name not in slow) if names and slow else None

    def _apart(self, positions: Ints) -> list[Ints]:
        """Rows of a shard that must be decoded go together. Others may be large, and go alone."""
        files, shards = self.manifest.files, self.manifest.locate(positions).shards
        decoded = pc.is_in(
            self.manifest.shards["shard_id"], files["shard_id"].filter(files["cached"])
        )
        places = np.arange(len(positions))
        keys = np.where(decoded.to_numpy()[shards], shards + len(places), places)
        return sorted((places[some] for _, some in groups(keys)), key=min)


def _read(reader: ManifestReader, positions: Ints, places: Ints) -> Iterator[tuple[int, Row | str]]:
    """Halving finds the rows that are to blame."""
    try:
        rows = plain_rows(reader.read(positions[places], staged=UNCACHED))
    except ShardcatError as error:
        raise_if_machine(error, reader.where(int(positions[places[0]])))
        if len(places) == 1:
            yield int(places[0]), str(error)
            return
        for half in np.array_split(places, 2):
            yield from _read(reader, positions, half)
    else:
        yield from zip(places.tolist(), rows, strict=True)
