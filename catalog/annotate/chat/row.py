"""A row's columns as one conversation."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from catalog.annotate.chat.messages import (
    Conversation,
    Message,
    is_trained,
    looks_like_message,
    message_of,
    parsed,
    texts_of,
    tools_of,
)
from catalog.annotate.rejected import Rejected
from loaders.errors import unknown

Row = Mapping[str, Any]

_SETTINGS = "chat_template_kwargs"
_BESIDE = "system", "history", "tools", "functions", _SETTINGS
"""The columns that are read without being named."""
_OF_SYSTEM = "system", "system_prompt"
_INSTRUCTING = "system", "developer"
_OF_STRUCTS = (".parquet", ".pq", ".parq", ".arrow", ".arrows", ".feather", ".ipc")


def columns_named(given: str, names: Sequence[str], flag: str) -> list[str]:
    """The columns that a flag means. A whole name wins over its commas."""
    columns = [given] if given in names else [name.strip() for name in given.split(",")]
    for column in columns:
        if column not in names:
            raise unknown("column", column, f"For {flag}, the dataset", names)
    return columns


def rows_in(batch: pa.RecordBatch, columns: Sequence[str]) -> list[Row]:
    """These columns, and those that go with a chat."""
    names = [name for name in batch.schema.names if name in columns or name in _BESIDE]
    values = [batch[name].to_pylist() for name in names]
    if (batch.schema.metadata or {}).get(b"shard", b"").decode().endswith(_OF_STRUCTS):
        values = _without_nulls(values)
    return [dict(zip(names, each, strict=True)) for each in zip(*values, strict=True)]


def conversation_of(row: Row, columns: Sequence[str], only_last: bool) -> Conversation | None:
    """None if the columns are empty. Turns that are not to be trained on get a `weight` of 0."""
    values = [_decoded(row[column]) for column in columns]
    if all(value in (None, "", []) for value in values):
        return None
    if len(columns) > 1:
        messages = _joined(row, columns, values)
    elif (found := messages_in(values[0])) is not None:
        messages = found
    else:
        raise Rejected(
            f"has no list of messages in {columns[0]!r}. If that is an answer, name its prompt "
            f"too, as in --chat prompt,{columns[0]}. For plain text, use --tokenize."
        )
    if only_last:
        last = max((at for at, m in enumerate(messages) if m["role"] == "assistant"), default=0)
        messages = _untrained(messages[:last]) + messages[last:]
    if not any(map(is_trained, messages)):
        raise Rejected("has no answer by the assistant to train on.")
    if all(message["role"] in ("assistant", "tool") for message in messages):
        remedy = f" Name its column too, as in --chat prompt,{columns[0]}." * (len(columns) == 1)
        raise Rejected(f"has an answer with no prompt.{remedy}")
    if messages[0]["role"] not in _INSTRUCTING and "system" not in columns:
        messages = _system(row.get("system")) + messages
    return Conversation(messages, *_tools_and_settings(row))


def _joined(row: Row, columns: Sequence[str], values: list[Any]) -> list[Message]:
    prompt: list[Message] = []
    words: list[str] = []
    has_turns = False
    for column, value in zip(columns[:-1], values, strict=False):
        if (found := messages_in(value)) is not None:
            prompt += _user(words) + found
            words, has_turns = [], has_turns or bool(found)
        elif column in _OF_SYSTEM:
            prompt = _system(value) + prompt
        elif (text := _text(value, column)).strip():
            words.append(text)
    if (answer := messages_in(values[-1])) is None:
        answer = [{"role": "assistant", "content": _text(values[-1], columns[-1])}]
        if not has_turns and "history" not in columns:
            prompt += messages_in(row.get("history")) or []
    prompt += _user(words)
    if repeated := _repeated(prompt, answer):
        has_own = answer[0]["role"] in _INSTRUCTING
        kept = [] if has_own else [m for m in prompt if m["role"] in _INSTRUCTING]
        prompt, answer = kept + answer[:repeated], answer[repeated:]
    return _untrained(prompt) + answer


def _repeated(prompt: list[Message], answer: list[Message]) -> int:
    """How many of the answer's messages lead up to the prompt's end, if it has the prompt too."""

    def gist(messages: list[Message]) -> list[tuple[str, str]]:
        return [(m["role"], "".join(texts_of(m)).strip()) for m in messages]

    asked, said = [each for each in gist(prompt) if each[0] not in _INSTRUCTING], gist(answer)
    if not asked or not said or said[0][0] in ("assistant", "tool"):
        return 0
    ends = range(len(asked), len(said) + 1)
    return next((end for end in ends if said[end - len(asked) : end] == asked), 0)


def messages_in(value: Any) -> list[Message] | None:
    """None for plain text, which may well be JSON of something else."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            spelled = json.loads(value, strict=False)
            items = spelled if isinstance(spelled, list) else [spelled]
            value = items if items and any(map(looks_like_message, items)) else value
    if isinstance(value, dict):
        lengths = {len(each) if isinstance(each, list) else -1 for each in value.values()}
        if len(lengths) == 1 and lengths != {-1}:  # `datasets` has stored lists of structs so.
            each = zip(*value.values(), strict=True)
            value = [dict(zip(value, fields, strict=True)) for fields in each]
        else:
            value = [value]
    if not isinstance(value, list):
        return None
    if all(isinstance(pair, list) and len(pair) == 2 for pair in value):  # Alpaca's `history`
        roles = "user", "assistant"
        value = [{"role": roles[at], "content": pair[at]} for pair in value for at in (0, 1)]
    return list(map(message_of, value))


def _text(value: Any, column: str) -> str:
    if not isinstance(value, str | int | float | None):
        raise Rejected(f"has neither text nor messages in {column!r}.")
    return "" if value is None else str(value)


def _decoded(value: Any) -> Any:
    with suppress(UnicodeDecodeError):
        return value.decode() if isinstance(value, bytes) else value
    return value


def _user(words: list[str]) -> list[Message]:
    return [{"role": "user", "content": "\n\n".join(words)}] if words else []


def _system(value: Any) -> list[Message]:
    message = message_of({"role": "system", "content": _decoded(value)})
    return [message] if any(map(str.strip, texts_of(message))) else []


def _untrained(messages: list[Message]) -> list[Message]:
    return [message | {"weight": 0} for message in messages]


def _tools_and_settings(row: Row) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    if not isinstance(given := parsed(row.get(_SETTINGS), f"`{_SETTINGS}`") or {}, dict):
        raise Rejected(f"has `{_SETTINGS}` that are not an object.")
    settings = {name: value for name, value in given.items() if value is not None}
    own = settings.pop("tools", None)
    return tools_of(row.get("tools") or row.get("functions") or own), settings


def _without_nulls(value: Any) -> Any:
    """A struct has the keys of all rows, which a template would take as present."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # Arrow's map
        value = dict(value)
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
