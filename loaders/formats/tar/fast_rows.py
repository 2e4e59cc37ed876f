"""Find the members of many mapped tar rows at once, with no Python for each row.

It serves rows that all have the same members in the same order. Others give None, and `tar.parse`
takes them one by one. Tests compare the two.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from loaders.arrays.address import Form, Ranges
from loaders.arrays.columns import Array
from loaders.formats.tar.fast_scan import octal
from loaders.formats.tar.walk import BLOCK

_BYTE = np.dtype(np.uint8)
_HEADER = Form("array", _BYTE, (BLOCK,))
_NAME_BYTES = 100
_OVERRIDES = (b"path=", b"size=", b"GNU.sparse.")


@dataclass(frozen=True)
class Members:
    names: Array
    """Of each row's first member."""
    key_lengths: Array
    bodies: dict[str, Ranges]
    """By extension, the content of each row's member."""

    def keys(self) -> list[str]:
        pairs = zip(self.names.tolist(), self.key_lengths.tolist(), strict=True)
        return [name[:length].decode() for name, length in pairs]


def find(records: Ranges, enough: Collection[str], split_last: bool) -> Members | None:
    """The rows' members, up to the last of those with the extensions in `enough`, if any."""
    found: Members | None = None
    ends = records.lengths
    starts = np.zeros_like(ends)
    while (starts < ends).any():
        if (starts + BLOCK > ends).any():
            return None
        headers = np.asarray(records.within(starts, starts + BLOCK, _HEADER).copy())
        sizes, kind = octal(headers[:, 124:135]), headers[0, 156]
        odd = (headers[:, 156] ^ kind) | headers[:, 135] | headers[:, 345]
        if sizes is None or odd.any() or (starts + BLOCK + sizes > ends).any():
            return None
        body = records.within(starts + BLOCK, starts + BLOCK + sizes)
        if kind == ord("0"):
            found = _with_member(found, headers, body, split_last)
            if found is None or (enough and found.bodies.keys() >= set(enough)):
                return found
        elif kind != ord("x") or _overrides(body):
            return None
        starts = starts + BLOCK + sizes + -sizes % BLOCK
    return found


def _overrides(headers: Ranges) -> bool:
    """Whether these PAX headers may say more of the next member than its times and owner."""
    records = b"".join(headers.copy())
    return any(word in records for word in _OVERRIDES)


def _with_member(
    found: Members | None, headers: Array, body: Ranges, split_last: bool
) -> Members | None:
    letters = np.ascontiguousarray(headers[:, :_NAME_BYTES])
    names = letters.view(f"S{_NAME_BYTES}").ravel()
    lengths = np.strings.str_len(names)
    # Bytes after a name's first zero would count as part of it here.
    if letters.max() > 126 or np.count_nonzero(letters) != lengths.sum():
        return None
    if found is None:
        search = np.strings.rfind if split_last else np.strings.find
        found = Members(names, search(names, b".", np.strings.rfind(names, b"/") + 1), {})
    else:
        first = found.names.view(_BYTE).reshape(letters.shape)
        if ((letters != first) & (np.arange(_NAME_BYTES) <= found.key_lengths[:, None])).any():
            return None
    suffix = names[0][found.key_lengths[0] :]
    extension = suffix[1:].decode().lower()
    if (
        extension in ("", "key", *found.bodies)
        or "/" in extension
        or (split_last and "." in extension)
        or (lengths != found.key_lengths + len(suffix)).any()
        or not np.strings.endswith(names, suffix).all()
    ):
        return None
    found.bodies[extension] = body
    return found
