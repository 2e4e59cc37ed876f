"""How much of a row a card shows, and text with marked stretches."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias
from urllib.parse import urlencode

Runs: TypeAlias = list[tuple[str, str]]
"""Stretches of text, each with its mark: '', 'hit', 'trained', 'removed' or 'added'."""

MOST_LETTERS = 1_000_000
"""Of one value. A browser takes seconds to lay out more."""
_LEAD_IN = 80


@dataclass(frozen=True)
class Style:
    whole: bool = False
    """Every column at its full length, and not the beginnings of the main ones."""
    find: str = ""
    """Words to mark, and to cut long texts around."""
    files: Mapping[str, object] | None = field(default=None, hash=False)
    """How the viewer's server knows the row. With None, the card stands alone."""

    def link(self, column: str, item: int | None = None) -> str:
        """The address of a value as a file, if there is a server."""
        if self.files is None:
            return ""
        query = {**self.files, "column": column, "item": item}
        return "file?" + urlencode({k: v for k, v in query.items() if v is not None})

    @property
    def _pattern(self) -> str:
        return r"\s+".join(map(re.escape, re.split(r"\s+", self.find)))

    def found_in(self, text: str) -> int | None:
        hit = self.find and re.search(self._pattern, text, re.IGNORECASE)
        return hit.start() if hit else None

    def runs(self, text: str, most: int) -> Runs:
        """Unless it is to be whole, `most` letters of it, with the first hit among them."""
        most = MOST_LETTERS if self.whole else most
        hit = self.found_in(text) or 0
        start = hit - min(_LEAD_IN, most // 3) if hit + len(self.find) > most // 2 else 0
        start = max(start, 0) if len(text) > most else 0
        shown = "…" * bool(start) + text[start : start + most] + "…" * (start + most < len(text))
        if not self.find:
            return [(shown, "")]
        pieces = re.split(f"({self._pattern})", shown, flags=re.IGNORECASE)
        return [(piece, "hit" * (at % 2)) for at, piece in enumerate(pieces) if piece]
