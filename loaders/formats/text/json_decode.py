"""Decode JSON as `json.loads` does, but faster, and with a limit on nesting."""

import json
from typing import Any

import msgspec

from loaders import settings

_decode = msgspec.json.Decoder().decode


def loads(text: bytes) -> Any:
    try:
        try:
            return _decode(text)
        except ValueError:
            # NaN, 1e999, half surrogates and byte-order marks: Python's reader takes them all.
            return json.loads(text)
    except RecursionError:
        raise settings.NESTING.refusal("The nesting of its JSON") from None


def checked_loads(text: bytes, deepest: int) -> Any:
    """`loads` for a scan, which refuses values nested deeper than `deepest`."""
    value = loads(text)
    if len(text) > 2 * deepest and not _is_flat(value) and _depth(value) > deepest:
        raise settings.NESTING.refusal("The nesting of its JSON")
    return value


def quick_loads(texts: list[bytes], deepest: int) -> list[Any] | None:
    """`checked_loads` of many texts with no Python for each, or None if one needs a closer look."""
    # Each level of nesting takes two bytes, and one of them opens it.
    long = texts if max(map(len, texts), default=0) > 2 * deepest else []
    if any(text.count(b"{") + text.count(b"[") > deepest for text in long):
        return None
    try:
        return list(map(_decode, texts))
    except (ValueError, RecursionError):
        return None


def _is_flat(value: Any) -> bool:
    return type(value) is dict and {dict, list}.isdisjoint(map(type, value.values()))


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if type(item) in (dict, list)]:
        depth += 1
        children = (item.values() if type(item) is dict else item for item in level)
        nested = (items for items in children if not {dict, list}.isdisjoint(map(type, items)))
        level = [child for items in nested for child in items]
    return depth
