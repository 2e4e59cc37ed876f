"""Read domain weights: a JSON list of entries, a JSON mapping, or a table."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from math import fsum, inf
from numbers import Real
from typing import Any

from catalog.query.attach import read_table
from catalog.select.request import Weights
from loaders import formats
from loaders.errors import ShardcatError, listed, reason
from loaders.formats.compression import split_name

Domain = tuple[str | None, ...]


def read_shares(weights: Weights, per: Sequence[str]) -> list[tuple[Domain, float]]:
    """Each domain, as the text of its `per` values, and its share of the whole."""
    entries = read_entries(weights, per)
    total = fsum(weight for _, weight in entries)
    return [(domain, weight / total) for domain, weight in entries]


def read_entries(weights: Weights, per: Sequence[str]) -> list[tuple[Domain, float]]:
    from_file = isinstance(weights, str | os.PathLike)
    name = os.fspath(weights) if isinstance(weights, str | os.PathLike) else "weights"
    entries = []
    for domain, weight in _entries(_load(name, per) if from_file else weights, name, len(per)):
        if len(domain) != len(per):
            raise ShardcatError(
                f"{name} has the domain {list(domain)}, but --per names {listed(per)}. "
                "Give one value for each column."
            )
        if isinstance(weight, bool) or not (isinstance(weight, Real) and 0 <= float(weight) < inf):
            raise ShardcatError(
                f"{name} gives {list(domain)} the weight {weight!r}. Use a number, 0 or more."
            )
        entries.append((tuple(map(_text, domain)), float(weight)))
    if not any(weight for _, weight in entries):
        raise ShardcatError(f"{name} has no weight above 0. Give some domain a share.")
    return entries


def _text(value: Any) -> str | None:
    return None if value is None else json.dumps(value) if isinstance(value, bool) else str(value)


def _load(path: str, per: Sequence[str]) -> Any:
    if not os.path.isfile(path):
        raise ShardcatError(f"There is no weights file {path}. Check the path.")
    if formats.by_name(path) in (None, "jsonl") and split_name(path)[1] != ".jsonl":
        try:
            with open(path, "rb") as file:
                return json.load(file, object_pairs_hook=lambda pairs: _unique(pairs, path))
        except ValueError as error:
            raise ShardcatError(f"{path} is not JSON ({reason(error)}). Repair it.") from error
    table = read_table(path, formats.detect(path))
    names = table.schema.names
    weight = next((name for name in names if name.lower() == "weight"), names[-1])
    if _as_number(weight) != weight:
        raise ShardcatError(f"{path} has no header. Start it with: {','.join(per)},weight")
    keys = list(per) if set(per) <= set(names) else [name for name in names if name != weight]
    return [
        {
            "domain": [row[key] for key in keys] if len(keys) > 1 else row[keys[0]],
            "weight": _as_number(row[weight]),
        }
        for row in (table.to_pylist() if keys else ())
    ]


def _as_number(value: Any) -> Any:
    try:
        return float(value)
    except (TypeError, ValueError):
        return value


def _unique(pairs: list[tuple[str, Any]], path: str) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ShardcatError(f"{path} lists {key!r} twice. Keep one entry for each domain.")
        mapping[key] = value
    return mapping


def _entries(loaded: Any, name: str, width: int) -> Iterator[tuple[list[Any], Any]]:
    if isinstance(loaded, Mapping):
        for key, value in loaded.items():
            if isinstance(value, Mapping):
                yield from (([key, *rest], w) for rest, w in _entries(value, name, width - 1))
            else:
                yield _values(key, width), value
        return
    for number, entry in enumerate(loaded if isinstance(loaded, Sequence) else [loaded], 1):
        if not isinstance(entry, Mapping) or not {"domain", "weight"} <= entry.keys():
            raise ShardcatError(
                f'Entry {number} of {name} is {entry!r}. Write {{"domain": ..., "weight": ...}} '
                "for each domain, or one mapping from domains to weights."
            )
        yield _values(entry["domain"], width), entry["weight"]


def _values(domain: Any, width: int) -> list[Any]:
    """A domain of several columns may be written as a list, or as text such as `3,7`."""
    if isinstance(domain, list | tuple):
        return list(domain)
    if isinstance(domain, str) and width > 1:
        return [part.strip().strip("'\"") for part in domain.strip("[]()").split(",")]
    return [domain]
