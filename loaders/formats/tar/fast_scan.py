"""List a tar of small, like samples with numpy alone. It is what most WebDataset shards are.

Anything unusual gives None, and `tarwalk` takes over. Tests compare the two.
"""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from loaders.arrays.columns import Array, Ints
from loaders.arrays.widen import TEXT
from loaders.formats.tar.walk import BLOCK

_NOTE = "(?:readme|licen[cs]e|notice|copying)"
NOTES = f"(^|/){_NOTE}$"
"""The keys of files that describe an archive, and are no sample."""

_MAGIC = int.from_bytes(b"usta", "little")
_POWERS = 8 ** np.arange(11)[::-1]
_GLANCE_BLOCKS = 2048
_LARGEST_MEAN_BLOCKS = 128  # Past this, hopping from header to header reads less of the file.
# Arrow would compile a pattern anew for each file, which takes longer than a small one's scan.
_TIMES = re.compile(rb"(?:\d+ [amc]time=[\d.]+\n)+")
_USUAL_KEYS = {
    split_last: re.compile(rf"(?:(?!_)(?:[^/\0]*+/)*+(?!(?i:{_NOTE})\0){stem}\0)*+")
    for split_last, stem in ((True, r"[^/.\0][^/\0]*+"), (False, r"[^/.\0]++"))
}
"""Of keys that each end in a zero byte, by whether a key may hold dots."""


@dataclass(frozen=True)
class Table:
    """Every sample has the same members in the same order. Arrays are [sample, member]."""

    keys: pa.Array
    extensions: list[str]
    offsets: Ints
    sizes: Ints
    starts: Ints
    """Where each sample's first header begins."""


def regular_samples(data: Any, split_last: bool) -> Table | None:
    count = len(data) // BLOCK
    if count < 4:
        return None
    magic = np.ndarray((count,), "<u4", data, 257, (BLOCK,))
    glance = magic[:_GLANCE_BLOCKS] == _MAGIC
    if not glance[0] or np.count_nonzero(glance) * _LARGEST_MEAN_BLOCKS < len(glance):
        return None
    blocks = np.frombuffer(data, np.uint8, count * BLOCK).reshape(count, BLOCK)
    at = np.flatnonzero(magic == _MAGIC)
    headers = blocks[at]
    sizes = octal(headers[:, 124:135])
    if sizes is None or not _sums_hold(headers) or (headers[:, 135] | headers[:, 345]).any():
        return None
    # If each header leads to the next, none of them is data that merely looks like a header.
    ends = at + 1 + -(-sizes // BLOCK)
    if (ends[:-1] != at[1:]).any() or ends[-1] >= count:
        return None
    if (rest := data[ends[-1] * BLOCK :]) != bytes(len(rest)):
        return None
    starts, others = at * BLOCK, headers[:, 156] != ord("0")
    offsets, names = starts + BLOCK, headers[:, :100]
    if others.any():
        if (headers[others, 156] != ord("x")).any() or (others & np.append(others[1:], True)).any():
            return None
        if not _only_times(blocks[at[others] + 1], sizes[others]):
            return None
        files = np.flatnonzero(~others)
        starts = starts[files - np.append(False, others[:-1])[files]]
        offsets, names, sizes = offsets[files], names[files], sizes[files]
    return _tabulate(names, offsets, sizes, starts, split_last)


def octal(digits: Array) -> Ints | None:
    """The number that each row of digits spells, unless one has anything else in it."""
    values = digits - np.uint8(ord("0"))
    if values.max(initial=0) > 7:
        return None
    numbers: Ints = values.astype(np.int64) @ _POWERS[-digits.shape[1] :]
    return numbers


def _sums_hold(headers: Array) -> bool:
    stored = octal(headers[:, 148:154])
    own = headers[:, 148:156].sum(axis=1, dtype=np.int32)
    sums = headers.sum(axis=1, dtype=np.uint32) - own + 8 * ord(" ")
    return stored is not None and bool((stored == sums).all())


def _only_times(bodies: Array, sizes: Ints) -> bool:
    """Whether these PAX headers hold only times, as those that `tarfile` adds do."""
    return bool(sizes.max() <= BLOCK and all(map(_TIMES.fullmatch, _texts(bodies))))


def _texts(letters: Array) -> list[bytes]:
    """Each row's bytes, less the zeros at its end."""
    texts: list[bytes] = np.ascontiguousarray(letters).view(f"S{letters.shape[1]}").ravel().tolist()
    return texts


def _tabulate(
    names: Array, offsets: Ints, sizes: Ints, starts: Ints, split_last: bool
) -> Table | None:
    if names.max() > 126:
        return None
    texts = _texts(names)
    first = texts[0].decode()
    base = first.rfind("/") + 1
    key = first[: max(first.rfind(".", base) if split_last else first.find(".", base), 0)]
    head = [name.decode() for name in texts[:64]]
    width = next((at for at, name in enumerate(head) if not name.startswith(f"{key}.")), len(head))
    if not key or len(texts) % width:
        return None
    suffixes = [name[len(key) :] for name in head[:width]]
    extensions = [suffix[1:].lower() for suffix in suffixes]
    odd = ("/" in e or not e or e == "key" or (split_last and "." in e) for e in extensions)
    if any(odd) or "\0" in "".join(extensions) or len(set(extensions)) < width:
        return None
    keys = _keys([texts[at::width] for at in range(width)], suffixes, split_last)
    if keys is None:
        return None
    # The size that catalogs record counts a validity bit for each key of several members.
    array = pa.array([*keys, None], TEXT)[:-1] if width > 1 else pa.array(keys, TEXT)
    by_sample = offsets.reshape(-1, width), sizes.reshape(-1, width)
    return Table(array, extensions, *by_sample, starts[::width])


def _keys(names: list[list[bytes]], suffixes: list[str], split_last: bool) -> list[str] | None:
    """The keys, if all are usual and distinct, and each list has them all with its suffix."""
    lists = [b"\0".join(each).decode() + "\0" for each in names]
    joined = lists[0].replace(f"{suffixes[0]}\0", "\0")
    if lists != [joined.replace("\0", f"{suffix}\0") for suffix in suffixes]:
        return None
    keys = joined.split("\0")[:-1]
    # A name with a zero byte inside it gives a key too many.
    are_distinct = len(set(keys)) == len(keys) == len(names[0])
    return keys if are_distinct and _USUAL_KEYS[split_last].fullmatch(joined) else None
