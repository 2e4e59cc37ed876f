"""A conversation as turns, read as `annotate --chat` reads it."""

import base64
import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from catalog.annotate.chat.messages import (
    REASONING,
    Message,
    calls_of,
    is_text,
    looks_like_message,
    texts_of,
)
from catalog.annotate.chat.row import messages_in
from catalog.annotate.rejected import Rejected
from catalog.cards.pictures import THUMBNAIL, Picture, picture_of
from catalog.cards.style import Runs, Style
from loaders.media.parts import with_sources
from loaders.media.sniff import is_image

_MOST_TURNS, _TURN_LETTERS = 4, 200
_SHOWN = "role", "content", "tool_calls", REASONING[0]


@dataclass
class Turn:
    role: str
    notes: str
    """Its other keys, such as `name` and `weight`."""
    reasoning: Runs
    parts: list[Runs | Picture] = field(default_factory=list)
    calls: list[tuple[str, Runs]] = field(default_factory=list)


@dataclass
class Chat:
    name: str
    turns: list[Turn]
    left_out: int


def chat_of(name: str, value: Any, style: Style) -> Chat | None:
    """None if the value is no conversation."""
    first = value[0] if isinstance(value, list) and value else value
    if not (isinstance(value, str) or looks_like_message(first)):
        return None
    try:
        messages = messages_in(value)
    except (Rejected, RecursionError):
        return None
    if not messages:
        return None
    shown = messages
    if not style.whole:
        said = (" ".join([*texts_of(m), _spelled(m.get("tool_calls", ""))]) for m in messages)
        hit = next((at for at, text in enumerate(said) if style.found_in(text) is not None), 0)
        shown = messages[hit if hit >= _MOST_TURNS else 0 :][:_MOST_TURNS]
    return Chat(name, [_turn(name, each, style) for each in shown], len(messages) - len(shown))


def _turn(name: str, message: Message, style: Style) -> Turn:
    def runs(text: str) -> Runs:
        return style.runs(text, _TURN_LETTERS) if text else []

    notes = " · ".join(f"{key}: {value}" for key, value in message.items() if key not in _SHOWN)
    turn = Turn(message["role"], notes * style.whole, runs(message.get(REASONING[0], "")))
    content = message["content"]
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        turn.parts.append(runs(part["text"]) if is_text(part) else _picture(name, part))
    indent = 2 if style.whole else None
    turn.calls = [(c["name"], runs(_spelled(c["arguments"], indent))) for c in calls_of(message)]
    return turn


def _picture(name: str, part: dict[str, Any]) -> Runs | Picture:
    """One that is only named stays a name: no address in the data is ever fetched."""
    sources: list[Any] = []
    with_sources({"content": [part]}, sources.append)
    source: Any = sources[0] if sources else ""
    if isinstance(source, dict):
        source = source.get("bytes") or source.get("path") or ""
    if isinstance(source, str) and source.startswith("data:"):
        with suppress(ValueError):
            source = base64.b64decode(source.partition(",")[2])
    if is_image(source):
        return picture_of(name, source, THUMBNAIL)
    return [(f"[picture {str(source)[:_TURN_LETTERS]}".rstrip() + "]", "")]


def _spelled(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, default=str, indent=indent)
