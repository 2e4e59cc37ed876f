"""One row, with each value in the form that shows it best."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from catalog.cards import pictures
from catalog.cards.changes import Change, change_of
from catalog.cards.chats import Chat, chat_of
from catalog.cards.pictures import Picture
from catalog.cards.recordings import Player, player_of
from catalog.cards.style import MOST_LETTERS, Runs, Style
from catalog.cards.tokens import Tokens, are_ids, tokens_of
from loaders.arrays.columns import BFLOAT16
from loaders.errors import RowError, raise_if_machine, reason
from loaders.media.image.stored_boxes import names_boxes
from loaders.media.masks import is_mask, words_of
from loaders.media.sniff import is_image, is_recording
from loaders.units import show_size

_MOST_PICTURES, _MOST_FIELDS, _MOST_NUMBERS = 4, 12, 8
_FIELD_LETTERS, _PASSAGE_LETTERS, _PASSAGE_TOKENS = 60, 420, 100
_MOST_TOKENS = 200_000
_PASSAGES = "text", "txt", "caption"
_LABELS = "label", "cls", "class_names", "captions", "component", "stage"


@dataclass(frozen=True)
class Known:
    """What is known of a row's columns, besides their values."""

    images: Collection[str] = ()
    """Those of pictures, in which other bytes are damage."""
    tokenizer: Callable[[str], str | None] = lambda column: None
    originals: Mapping[str, str] = field(default_factory=dict)
    """For a column that was computed from one other, that one."""


@dataclass
class Value:
    name: str
    runs: Runs
    link: str = ""
    """Where all of it is, if this is not all."""


@dataclass
class Card:
    shard: str
    place: str
    style: Style
    pictures: list[Picture] = field(default_factory=list)
    players: list[Player] = field(default_factory=list)
    chats: list[Chat] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    passages: list[Value] = field(default_factory=list)
    tokens: list[Tokens] = field(default_factory=list)
    fields: list[Value] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    referenced: list["Card"] = field(default_factory=list)
    """Their `place` is the name of the reference."""

    @property
    def _side(self) -> int:
        return pictures.LARGE if self.style.whole else pictures.THUMBNAIL

    def add_row(self, row: dict[str, Any], known: Known) -> None:
        """A value that cannot be shown leaves a problem, and the others are shown."""
        # A JSON member whose fields are all columns too says nothing more.
        row = {n: v for n, v in row.items() if not (isinstance(v, dict) and v and {*v} <= {*row})}
        for name, value in row.items():
            self._try(name, partial(self._add, name, value, name in known.images))
        photos = (
            p for p in self.pictures if not is_mask(p.name) and isinstance(row[p.name], bytes)
        )
        if photo := next(photos, None):
            for name in (name for name in row if row[name] is not None):
                self._try(name, partial(self._draw, name, row, photo))
        if self.style.whole:
            self._pair_texts(row, known.originals)
        else:
            self._abridge(row)
        if self.style.whole or not (self.chats or self.passages):
            most = _MOST_TOKENS if self.style.whole else _PASSAGE_TOKENS
            for name in (name for name in row if are_ids(name, row[name])):
                labels = row.get(
                    name.replace("input_ids", "labels") if "input" in name else "labels"
                )
                self.tokens.append(tokens_of(name, row[name], labels, known.tokenizer(name), most))

    def _try(self, name: str, show: Callable[[], None]) -> None:
        try:
            show()
        except (RowError, ValueError) as error:
            raise_if_machine(error, name)
            if not any(problem.startswith(f"{name} ") for problem in self.problems):
                self.problems.append(f"{name} cannot be shown: {reason(error)}.")

    def _add(self, name: str, value: Any, is_of_images: bool) -> None:
        style = self.style
        if files := files_in(value):
            return self._add_files(name, files, is_of_images)
        if (pixels := pictures.pixels_in(value)) is not None:
            return self.pictures.append(pictures.picture_of(name, pixels, self._side))
        if chat := chat_of(name, value, style):
            return self.chats.append(chat)
        if isinstance(value, str) and (len(value) > _FIELD_LETTERS or name in _PASSAGES):
            link = style.link(name) * (style.whole and len(value) > MOST_LETTERS)
            return self.passages.append(Value(name, style.runs(value, _PASSAGE_LETTERS), link))
        text = spelled(value, style.whole) if style.whole or not style.find else _found(value)
        link = style.link(name) * (style.whole and len(text) > MOST_LETTERS)
        self.fields.append(Value(name, style.runs(text, _FIELD_LETTERS), link))

    def _add_files(self, name: str, files: list[bytes], are_images: bool) -> None:
        for item, content in enumerate(files[: None if self.style.whole else _MOST_PICTURES]):
            link = self.style.link(name, item)
            if is_recording(content) and not is_image(content):
                self.players.append(player_of(name, content, self._side, link))
            elif are_images or is_image(content):
                side = pictures.THUMBNAIL if is_mask(name) else self._side
                self.pictures.append(pictures.picture_of(name, content, side, link))
            else:
                text = f"{show_size(len(content))}: {repr(content[:_FIELD_LETTERS])[2:-1]}"
                text += "…" * (len(content) > _FIELD_LETTERS)
                runs = self.style.runs(text, _FIELD_LETTERS)
                self.fields.append(Value(name, runs, link * self.style.whole))

    def _draw(self, name: str, row: dict[str, Any], photo: Picture) -> None:
        value, content = row[name], row[photo.name]
        if names_boxes(name) and isinstance(value, list | np.ndarray):
            photo.boxes += pictures.boxes_of(name, row, content)
        elif is_mask(name) and is_image(value) and not {"depth", "disparity"} & {*words_of(name)}:
            photo.overlays.append(pictures.overlay_of(value, content, self._side))
            self.pictures = [picture for picture in self.pictures if picture.name != name]
            if self.style.whole:
                link = "" if isinstance(value, list) else self.style.link(name, 0)
                self.fields.append(Value(name, [(f"drawn on {photo.name}", "")], link))

    def _abridge(self, row: dict[str, Any]) -> None:
        """Keep what tells rows apart: hits, labels, and one of the texts that start alike."""

        def rank(each: Value) -> int:
            if any(mark for _, mark in each.runs) or each.name in _LABELS:
                return 0
            value = row[each.name]
            is_long = (len(value) if isinstance(value, list) else np.size(value)) > _MOST_NUMBERS
            return 2 if is_long or isinstance(value, dict) else 1

        starts = {
            each.runs[0][0][:_FIELD_LETTERS]: each for each in reversed(self.passages) if each.runs
        }
        self.passages = [each for each in self.passages if each in starts.values()]
        has_more = self.pictures or self.players or self.chats or self.passages
        fields = [each for each in self.fields if rank(each) < 2 or not has_more]
        self.fields = sorted(fields, key=rank)[:_MOST_FIELDS]

    def _pair_texts(self, row: dict[str, Any], originals: Mapping[str, str]) -> None:
        passages = {passage.name: passage for passage in self.passages}
        for name, source in originals.items():
            if source not in passages or not isinstance(text := row.get(name), str):
                continue
            # A label that was computed from a text has too little of it to be a cleaned one.
            if name in passages or len(text) > len(row[source]) // 4 or not text:
                self.changes.append(change_of(source, name, row[source], text))
        paired = {name for change in self.changes for name in (change.original, change.cleaned)}
        self.passages = [each for each in self.passages if each.name not in paired or each.link]
        self.fields = [each for each in self.fields if each.name not in paired]


def files_in(value: Any) -> list[bytes]:
    """The contents of bytes, of a `{bytes, path}` pair, or of a list of either."""
    items = value if isinstance(value, list) else [value]
    contents = (item.get("bytes") if isinstance(item, dict) else item for item in items)
    return [content for content in contents if isinstance(content, bytes)]


def spelled(value: Any, whole: bool) -> str:
    if isinstance(value, np.ndarray) and value.ndim:
        if value.dtype == BFLOAT16:
            value = (value.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        # Each number takes three letters or more, so no more of them could be shown.
        flat = value.ravel()[: MOST_LETTERS // 2 if whole else _MOST_NUMBERS + 1]
        shown = value if len(flat) == value.size else flat
        is_plain = value.ndim == 1 and value.size <= _MOST_NUMBERS
        return f"{value.dtype}{list(value.shape)} " * (not is_plain) + spelled(list(shown), whole)
    if isinstance(value, list | tuple) and not any(isinstance(item, dict) for item in value):
        items = (item.tolist() if getattr(item, "ndim", 0) else item for item in value)
        texts = [spelled(item, whole) for item in items][: None if whole else _MOST_NUMBERS]
        return f"[{', '.join(texts)}{', …' * (len(texts) < len(value))}]"
    if isinstance(value, list | dict):
        indent = 2 if whole else None
        return json.dumps(value, ensure_ascii=False, indent=indent, default=_plain, skipkeys=True)
    if isinstance(value, float | np.floating) and not whole:
        return f"{value:.5g}"
    return "NULL" if value is None else str(value)


def _found(value: Any) -> str:
    """Whole if it may have text, in which a hit can be anywhere."""
    is_nested = isinstance(value, list | dict)
    return " ".join(spelled(value, True).split()) if is_nested else spelled(value, False)


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
