"""The name that a file's field has in rows."""

from collections.abc import Container, Sequence

JSON_FIELD = "json/"
"""Marks the fields that are keys of a tar's JSON member."""


def row_name(field: str, taken: Container[str]) -> str:
    """The field's own name, with a prefix if `sample_id` or another column has that."""
    name = field.removeprefix(JSON_FIELD)
    if name == "sample_id" or name in taken:
        name = f"{'json' if field.startswith(JSON_FIELD) else 'data'}_{name}"
    return free_name(name, taken)


def free_name(name: str, taken: Container[str]) -> str:
    """`name`, or the first of `name_2`, `name_3` that is not taken."""
    fresh, number = name, 1
    while fresh in taken:
        number += 1
        fresh = f"{name}_{number}"
    return fresh


def distinct(names: Sequence[str]) -> list[str]:
    """The names, with `_2`, `_3` added to repeats."""
    result: list[str] = []
    for name in names:
        result.append(free_name(name, {*names, *result}) if name in result else name)
    return result
