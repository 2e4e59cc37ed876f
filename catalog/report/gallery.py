"""Which rows a report shows."""

import numpy as np

from catalog.cards.card import Card
from catalog.cards.reading import Rows
from catalog.cards.style import Style
from loaders.arrays.columns import is_list
from loaders.order.permutation import key_from, permute
from loaders.read.options import ReadOptions
from loaders.read.references import Pick, plain_rows

_MOST_REFERENCES = 3


def draw_cards(rows: Rows, count: int, seed: int | None) -> list[Card]:
    """`count` rows, drawn by `seed`, or else the first. One that cannot be read says why."""
    if not count:
        return []
    manifest = rows.manifest
    positions = np.arange(min(count, len(manifest)))
    if seed is not None:
        key = np.array([key_from("gallery", seed)], np.uint64)
        positions = permute(positions, np.array([len(manifest)]), key)
    lists = (ref for ref in manifest.header.refs if is_list(manifest.schema.field(ref).type))
    options = ReadOptions(picks=dict.fromkeys(lists, Pick(_MOST_REFERENCES)), as_rows=plain_rows)
    cards = dict(rows.cards(positions, [Style()] * len(positions), options))
    return [cards[at] for at in range(len(positions))]
