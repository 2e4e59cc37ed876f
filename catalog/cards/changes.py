"""A cleaned text beside its original, with what was removed and added marked."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from catalog.cards.style import Runs, Style

_MOST_PAIRS = 4_000_000  # Matching can take a step for each pair of pieces.
_PIECES = re.compile(r"[^\n]*\n|[^\n]+"), re.compile(r"\w+\s*|\W")
"""Lines are matched first, and then the words of those that differ."""


@dataclass
class Change:
    original: str
    cleaned: str
    before: Runs = field(default_factory=list)
    after: Runs = field(default_factory=list)

    @property
    def count(self) -> int:
        return max(sum(bool(mark) for _, mark in runs) for runs in (self.before, self.after))


def change_of(original: str, cleaned: str, before: str, after: str) -> Change:
    change = Change(original, cleaned)
    (before, _), (after, _) = (Style(whole=True).runs(text, 0)[0] for text in (before, after))
    for old, new in _stretches(before, after, 0):
        change.before += [(old, "removed" * (old != new))] * bool(old)
        change.after += [(new, "added" * (old != new))] * bool(new)
    return change


def _stretches(before: str, after: str, depth: int) -> Iterator[tuple[str, str]]:
    if before == after or depth == len(_PIECES):
        yield before, after
        return
    old, new = _PIECES[depth].findall(before), _PIECES[depth].findall(after)
    if len(old) * len(new) > _MOST_PAIRS * (25 if depth == 0 else 1):
        yield before, after
        return
    is_long = len(old) * len(new) > _MOST_PAIRS // 16
    for _, a, b, c, d in SequenceMatcher(None, old, new, autojunk=is_long).get_opcodes():
        yield from _stretches("".join(old[a:b]), "".join(new[c:d]), depth + 1)
