"""Tell where the first dot of names may lie inside keys, so that samples would merge.

`clip.0.png` and `clip.1.png` are two samples or one with two pictures, and only the user knows.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from loaders.errors import listed
from loaders.formats.base import File

_MOST_NAMES = 8
"""A lone sample with more members than this is more likely many samples."""


def by_extensions(samples: Iterable[Iterable[str]]) -> Counter[tuple[str, ...]]:
    return Counter(map(tuple, samples))


def check(file: File, rows: Mapping[tuple[str, ...], int]) -> None:
    """Refuse such a file, unless --key-split was given. `rows` are counted by their extensions."""
    if not any("." in extension for extensions in rows for extension in extensions):
        return
    uses: Counter[str] = Counter()
    for extensions, count in rows.items():
        uses.update(dict.fromkeys(_ends(extensions), count))
    is_alone = sum(rows.values()) == 1
    odd = next((row for row in rows if _seem_keys(_ends(row), uses, is_alone)), None)
    if odd is None or file.has_given_key_split:
        return
    error = file.bad(
        f"has names with several dots, and keys that end at the first would give one row the "
        f"columns {listed(odd, 4)}",
        "If its keys hold dots, pass --key-split last. For those columns, pass --key-split first.",
    )
    if file.options.edition >= 3 and file.is_shard:
        raise error
    file.warnings.append(str(error))


def _ends(extensions: Iterable[str]) -> dict[str, set[str]]:
    """The last parts of extensions, by what comes before. `part.0` and `part.1` are one list."""
    ends: dict[str, set[str]] = defaultdict(set)
    for middle, _, end in (extension.rpartition(".") for extension in extensions):
        ends[middle].add(end)
    found: dict[str, set[str]] = defaultdict(set)
    for middle, own in ends.items():
        item = re.fullmatch(r"(\D+)\.\d+", middle)
        found[item[1] if item and len(own) == 1 and f"{item[1]}.0" in ends else middle] |= own
    return found


def _seem_keys(ends: dict[str, set[str]], uses: Counter[str], is_alone: bool) -> bool:
    """True of `1.txt, 2.txt`, but not of `left.jpg, right.jpg` in each row or `0.jpg, json`."""
    is_numbered = any(map(str.isdigit, "".join(ends)))
    if "" in ends:
        return is_numbered and all(each == ends[""] for each in ends.values())
    is_rare = all(uses[middle] == 1 for middle in ends)
    if len(ends) == 1:
        return is_numbered and is_rare
    if is_alone:  # No other row tells whether its names are usual.
        is_rare = len(ends) > _MOST_NAMES or all(len(each) > 1 for each in ends.values())
    return is_numbered or is_rare
