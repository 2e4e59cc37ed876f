"""Decode JSON as `json.loads` does, but faster, and with a limit on nesting."""

import json
from itertools import chain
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
    # Each level of nesting takes two bytes.
    if len(text) > 2 * deepest and _depth([value]) > deepest:
        raise settings.NESTING.refusal("The nesting of its JSON")
    return value


def quick_loads(texts: list[bytes], deepest: int) -> list[Any] | None:
    """`checked_loads` of many texts with no Python for each, or None if one needs a closer look."""
    try:
        values = list(map(_decode, texts))
    except (ValueError, RecursionError):
        return None
    are_short = max(map(len, texts), default=0) <= 2 * deepest
    return values if are_short or _depth(values) <= deepest else None


def _depth(level: list[Any]) -> int:
    """That of the deepest of these values."""
    depth = 0
    while not {dict, list}.isdisjoint(map(type, level)):
        dicts, lists = (filter(kind.__instancecheck__, level) for kind in (dict, list))
        depth, level = depth + 1, list(chain.from_iterable(chain(map(dict.values, dicts), lists)))
    return depth
