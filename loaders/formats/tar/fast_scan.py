"""List a tar of small, like samples with numpy alone. It is what most WebDataset shards are.

Anything unusual gives None, and `tarwalk` takes over. Tests compare the two.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaders.arrays.columns import Array, Ints
from loaders.arrays.widen import text_scalar
from loaders.formats.tar.walk import BLOCK

NOTES = r"(^|/)(readme|licen[cs]e|notice|copying)$"
"""The keys of files that describe an archive, and are no sample."""

_MAGIC = int.from_bytes(b"usta", "little")
_GLANCE_BLOCKS = 2048
_LARGEST_MEAN_BLOCKS = 128  # Past this, hopping from header to header reads less of the file.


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
    if not glance[0] or glance.sum() * _LARGEST_MEAN_BLOCKS < len(glance):
        return None
    blocks = np.frombuffer(data, np.uint8, count * BLOCK).reshape(count, BLOCK)
    at = np.flatnonzero(magic == _MAGIC)
    headers = blocks[at]
    sizes = octal(headers[:, 124:135])
    if sizes is None or not _sums_hold(headers) or headers[:, [135, 345]].any():
        return None
    # If each header leads to the next, none of them is data that merely looks like a header.
    ends = at + 1 + -(-sizes // BLOCK)
    if (
        (ends[:-1] != at[1:]).any()
        or ends[-1] >= count
        or any(data[ends[-1] * BLOCK :].strip(b"\0"))
    ):
        return None
    kinds, extended = headers[:, 156], headers[:, 156] == ord("x")
    if (
        ((kinds != ord("0")) & ~extended).any()
        or extended[-1]
        or (extended[1:] & extended[:-1]).any()
    ):
        return None
    if extended.any() and not _only_times(blocks[at[extended] + 1], sizes[extended]):
        return None
    files = np.flatnonzero(~extended)
    starts = at[files - np.append(False, extended[:-1])[files]] * BLOCK
    return _tabulate(
        headers[files, :100], (at[files] + 1) * BLOCK, sizes[files], starts, split_last
    )


def octal(digits: Array) -> Ints | None:
    """The number that each row of digits spells, unless one has anything else in it."""
    values = digits - np.uint8(ord("0"))
    if (values > 7).any():
        return None
    numbers: Ints = values.astype(np.int64) @ 8 ** np.arange(digits.shape[1] - 1, -1, -1)
    return numbers


def _sums_hold(headers: Array) -> bool:
    stored = octal(headers[:, 148:154])
    own = headers[:, 148:156].sum(axis=1, dtype=np.int32)
    sums = headers.sum(axis=1, dtype=np.uint32) - own + 8 * ord(" ")
    return stored is not None and bool((stored == sums).all())


def _only_times(bodies: Array, sizes: Ints) -> bool:
    """Whether these PAX headers hold only times, as those that `tarfile` adds do."""
    texts = pa.array(np.ascontiguousarray(bodies).view(f"S{BLOCK}").ravel(), pa.binary())
    plain = pc.match_substring_regex(texts, r"^(\d+ [amc]time=[\d.]+\n)+$")
    return bool(sizes.max() <= BLOCK and pc.all(plain).as_py())


def _tabulate(
    names: Array, offsets: Ints, sizes: Ints, starts: Ints, split_last: bool
) -> Table | None:
    if (names > 126).any():
        return None
    # pyarrow ends each name at its first zero byte.
    texts = pa.array(np.ascontiguousarray(names).view("S100").ravel(), pa.binary()).cast(
        pa.large_string()
    )
    first = texts[0].as_py()
    base = first.rfind("/") + 1
    key = first[: max(first.rfind(".", base) if split_last else first.find(".", base), 0)]
    head = texts[:64].to_pylist()
    width = next((at for at, name in enumerate(head) if not name.startswith(f"{key}.")), len(head))
    if not key or len(texts) % width:
        return None
    suffixes = [name[len(key) :] for name in head[:width]]
    extensions = [suffix[1:].lower() for suffix in suffixes]
    odd = ("/" in e or not e or e == "key" or (split_last and "." in e) for e in extensions)
    if any(odd) or len(set(extensions)) < width:
        return None
    keys = pc.binary_replace_slice(texts[::width], -len(suffixes[0]), 100, "")
    for at, suffix in enumerate(suffixes):
        expected = pc.binary_join_element_wise(keys, text_scalar(suffix), text_scalar(""))
        if not expected.equals(texts[at::width]):
            return None
    stem = "[^/.][^/]*" if split_last else "[^/.]+"
    usual = pc.match_substring_regex(keys, f"^([^_].*/)?{stem}$")
    notes = pc.match_substring_regex(keys, f"(?i)^_|{NOTES}")
    if usual.false_count or notes.true_count or len(keys.unique()) < len(keys):
        return None
    return Table(
        keys, extensions, offsets.reshape(-1, width), sizes.reshape(-1, width), starts[::width]
    )
