"""Some real rows, read as a loader reads them."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loaders.arrays.columns import BFLOAT16, as_list
from loaders.errors import RowError, ShardcatError
from loaders.manifest.file import Manifest
from loaders.media.images import decode_with_pillow
from loaders.media.sniff import is_image
from loaders.order.permutation import key_from, permute
from loaders.read.copies.stretch import UNCACHED, within
from loaders.read.manifest_reader import ManifestReader
from loaders.read.options import ReadOptions

_THUMBNAIL = (320, 320)
_MOST_IMAGES = 4
_MOST_FIELDS = 12
_FIELD_LETTERS = 60
_PASSAGE_LETTERS = 420
_PASSAGES = ("text", "txt", "caption")


@dataclass
class Card:
    shard: str
    place: str
    images: list[tuple[str, str]] = field(default_factory=list)
    """Each with its column's name, as are `passages` and `fields`."""
    passages: list[tuple[str, str]] = field(default_factory=list)
    fields: list[tuple[str, str]] = field(default_factory=list)
    problem: str = ""

    def add(self, name: str, value: Any) -> None:
        if is_image(value):
            images = (value if isinstance(value, list) else [value])[:_MOST_IMAGES]
            self.images += [(name, _thumbnail(data)) for data in images if isinstance(data, bytes)]
        elif isinstance(value, str) and (len(value) > _FIELD_LETTERS or name in _PASSAGES):
            self.passages.append((name, _cut(value, _PASSAGE_LETTERS)))
        elif value is not None and len(self.fields) < _MOST_FIELDS:
            self.fields.append((name, _cut(_spelled(value), _FIELD_LETTERS)))


def draw_cards(manifest: Manifest, count: int, seed: int) -> list[Card]:
    """`count` rows, drawn by `seed`. One that cannot be read says why."""
    if not count:
        return []
    size, key = np.array([len(manifest)]), np.array([key_from("gallery", seed)], np.uint64)
    positions = permute(np.arange(min(count, len(manifest))), size, key)
    rows, at = ManifestReader(manifest, ReadOptions()), manifest.locate(positions)
    cards = []
    for number, shard in enumerate(manifest.shards.take(at.shards).to_pylist()):
        card = Card(shard["shard"], f"{shard['dataset']} · row {at.rows[number]:,}")
        try:
            with within(UNCACHED):  # A few rows are not worth a copy of the rest.
                columns = rows.read(positions[number : number + 1])
            for name, column in columns.items():
                value = as_list(column)[0]
                if isinstance(value, dict) and value.keys() <= columns.keys():
                    continue  # A JSON member whose fields are all columns too.
                try:
                    card.add(name, value)
                except RowError as error:
                    card.problem = f"{name} cannot be shown: {error}."
        except ShardcatError as error:
            card.problem = str(error)
        cards.append(card)
    return cards


def _thumbnail(data: bytes) -> str:
    image, jpeg = decode_with_pillow(data), io.BytesIO()
    image.thumbnail(_THUMBNAIL)
    image.save(jpeg, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()


def _spelled(value: Any) -> str:
    if isinstance(value, np.ndarray):
        if value.dtype == BFLOAT16:
            return f"bfloat16{list(value.shape)}"
        return f"{value.dtype}{list(value.shape)} {_spelled(value.ravel()[:20].tolist())}"
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, Sequence) and not isinstance(value, str):
        return f"[{', '.join(map(_spelled, value[:20]))}{', …' * (len(value) > 20)}]"
    return str(value)


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[:most].rstrip() + "…"
