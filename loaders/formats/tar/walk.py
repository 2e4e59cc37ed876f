"""List the files in a tar archive that lies in memory, about ten times as fast as `tarfile`."""

import io
import posixpath
import tarfile
from dataclasses import dataclass
from typing import Any

import numpy as np

from loaders import settings

BLOCK = 512
_REGULAR = b"0\x007"
_WITHOUT_DATA = b"123456"
_END = bytes(BLOCK)


@dataclass(slots=True)
class Member:
    name: str
    start: int
    """Where its first header begins."""
    offset: int
    size: int
    kind: int
    link: str = ""

    @property
    def is_regular(self) -> bool:
        return self.kind in _REGULAR

    @property
    def is_link(self) -> bool:
        return self.kind in b"12"

    @property
    def is_sparse(self) -> bool:
        return self.kind == ord("S")


def walk(data: Any, start: int = 0, headers: list[int] | None = None) -> tuple[list[Member], int]:
    """The members from `start` up to an empty block or the end, and where they stop.

    `data` gives bytes when sliced. Each header's position is added to `headers`.
    """
    members: list[Member] = []
    position, end = start, len(data)
    pending: dict[str, str] = {}
    shared: dict[str, str] = {}
    while position + BLOCK <= end and (header := data[position : position + BLOCK]) != _END:
        if headers is not None:
            headers.append(position)
        try:
            size = int(header[124:135], 8) if header[135] in b"\0 " else _number(header[124:136])
        except ValueError:
            size = _number(header[124:136])
        if size < 0:
            raise ValueError(f"the header at byte {position:,} is damaged")
        kind, offset = header[156], position + BLOCK
        if kind in b"xXgLK":
            body = data[offset : offset + size]
            if kind in b"LK":
                pending["path" if kind == ord("L") else "linkpath"] = _text(body)
            else:
                (shared if kind == ord("g") else pending).update(_pax_records(body))
            position = offset + -size % BLOCK + size
            continue
        name = header[:100].partition(b"\0")[0].decode("utf-8", "surrogateescape")
        if header[345] and header[257:263] == b"ustar\0":
            name = f"{_text(header[345:500])}/{name}"
        link = _text(header[157:257]) if kind in b"12" else ""
        if kind == ord("S"):
            more = header[482]
            while more and offset + BLOCK <= end:
                more, offset = data[offset : offset + BLOCK][504], offset + BLOCK
        if pending or shared:
            pending = shared | pending
            name, link = pending.get("path", name), pending.get("linkpath", link)
            size = max(int(pending.get("size", size)), 0)
            if any(key.startswith("GNU.sparse.") for key in pending):
                name, kind = pending.get("GNU.sparse.name", name), ord("S")
            pending = {}
        if kind in _WITHOUT_DATA:
            size = 0
        if not name.endswith("/"):
            members.append(Member(name, start, offset, size, kind, link))
        start = position = offset + -size % BLOCK + size
    return members, position


def list_archive(data: Any) -> list[Member]:
    """All members of a whole archive, checked. Damage raises ValueError."""
    members: list[Member] = []
    headers: list[int] = []
    everything, position = np.frombuffer(data, np.uint8), 0
    while True:
        try:
            found, position = walk(data, position, headers)
        finally:
            _check_sums(everything, headers)
            headers.clear()
        members += found
        if position + BLOCK > len(data):
            last = f"after {members[-1].name!r}" if members else "before its first file"
            raise ValueError(f"it is cut short {last}, with no end-of-archive mark")
        # Archives joined with `cat` go on after the empty blocks.
        while position < len(data) and not (rest := everything[position:][: 1 << 16]).any():
            position += len(rest)
        if position >= len(data):
            return members
        position += int(np.flatnonzero(rest)[0]) // BLOCK * BLOCK


def _check_sums(everything: Any, headers: list[int]) -> None:
    blocks = everything[: len(everything) // BLOCK * BLOCK].reshape(-1, BLOCK)
    for first in range(0, len(headers), 4096):
        at = np.array(headers[first : first + 4096])
        rows = blocks[at // BLOCK]
        stored = rows[:, 148:156].copy()
        rows[:, 148:156] = ord(" ")
        sums = rows.sum(axis=1, dtype=np.int32)
        usual = (stored[:, :6].astype(np.int32) - ord("0")) @ 8 ** np.arange(5, -1, -1)
        for odd in np.flatnonzero(usual != sums).tolist():
            # Old writers pad the field otherwise, or sum signed bytes.
            if _number(stored[odd].tobytes()) not in (sums[odd], rows[odd].view(np.int8).sum()):
                raise ValueError(f"the header at byte {at[odd]:,} is damaged, or it is no tar")


def _number(field: bytes) -> int:
    """A numeric field, or -1 if it is none."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    try:
        return int(field.partition(b"\0")[0].strip() or b"0", 8)
    except ValueError:
        return -1


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode("utf-8", "surrogateescape")


def _pax_records(body: bytes) -> dict[str, str]:
    records, position = {}, 0
    while position < len(body) and body[position]:
        space = body.index(b" ", position)
        end = position + int(body[position:space])
        if end <= space:
            raise ValueError("a PAX header is damaged")
        key, _, value = _text(body[space + 1 : end - 1]).partition("=")
        if value and (key in ("path", "linkpath", "size") or key.startswith("GNU.sparse.")):
            records[key] = value
        position = end
    return records


def resolve(link: Member, by_name: dict[str, Member]) -> Member | None:
    """The file inside the archive that a link leads to. `by_name` has normalised names."""
    member: Member | None = link
    for _ in range(32):
        if member is None or not member.is_link:
            return member
        folder = posixpath.dirname(member.name) if member.kind == ord("2") else ""
        member = by_name.get(posixpath.normpath(posixpath.join(folder, member.link)))
    return None


def content(data: Any, member: Member) -> bytes:
    """A member's bytes, with the holes of a sparse one filled."""
    if not member.is_sparse:
        return bytes(data[member.offset : member.offset + member.size])

    alone = io.BytesIO(data[member.start : member.offset + member.size] + bytes(3 * BLOCK))
    with tarfile.open(fileobj=alone) as archive:
        info = archive.getmembers()[0]
        settings.LINE.check(info.size, f"The sparse member {member.name!r}")
        stream = archive.extractfile(info)
        return stream.read() if stream else b""


def pack(name: str, body: bytes) -> bytes:
    """One member, as it would stand in an archive."""
    info = tarfile.TarInfo(name)
    info.size = len(body)
    return info.tobuf(tarfile.GNU_FORMAT) + body + bytes(-len(body) % BLOCK)
