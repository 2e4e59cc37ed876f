"""Counts and sizes as people write them: `30B`, `2.5M`, `200GB`."""

import os
import re
from decimal import Decimal
from typing import Any

from loaders.errors import UsageError

_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_SIZES = {"": 1, "b": 1} | {
    letter + tail: base**power
    for power, letter in enumerate("kmgt", 1)
    for tail, base in (("", 1000), ("b", 1000), ("ib", 1024))
}


def _parse(value: object, units: dict[str, int]) -> Decimal | None:
    found = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d{1,2})?) ?([a-z]*)", str(value).lower().strip())
    return Decimal(found[1]) * units[found[2]] if found and found[2] in units else None


def parse_count(value: int | float | str, what: str) -> int:
    """A whole number of rows or tokens. `what` names the option in errors."""
    count = _parse(str(value).replace("_", ""), _COUNTS)
    if count is None or count % 1:
        raise UsageError(f"{what} is {value!r}. Give a whole number, such as 5000, 2.5M or 30B.")
    return int(count)


def size_setting(variable: str) -> int | None:
    """The size that an environment variable gives, if it is set."""
    value = os.environ.get(variable)
    if not value:
        return None
    size = _parse(value, _SIZES)
    if size is None:
        raise UsageError(f"{variable} is {value!r}. Give an amount, such as 5000, 512MiB or 200GB.")
    return int(size)


def show_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{name} is {value!r}. Give a whole number, {least} or more.")
    return int(value)
