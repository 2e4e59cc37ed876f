"""How messages name annotations. A bare name would be taken for a column, which it may not be."""

from collections.abc import Iterable

from loaders.errors import listed


def the_annotations(parts: Iterable[str]) -> str:
    names = list(map(repr, parts))
    return f"the annotation{'s' * (len(names) > 1)} {listed(names)}"
