"""The work of a build on one shard. It touches no database, so it can run anywhere."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from typing import Any

from catalog.build import sidecars, spans
from catalog.build.index_file import FieldIndex, FileIndex, index_file
from catalog.build.leaving import Allowance
from catalog.build.path_columns import NamedFiles, Seen
from loaders import formats, storage
from loaders.arrays.names import row_name
from loaders.errors import ShardcatError, raise_if_machine
from loaders.formats import compression
from loaders.formats.base import File, Layout, Members, Options
from loaders.formats.loose.path_column import Home
from loaders.read.shard_file import WHOLE_HASH, ZIP_TIME
from loaders.storage import Lookup, Stamp, reading, zips
from loaders.storage.hashing import Hashing, WholeHash
from loaders.storage.paths import is_url
from loaders.storage.zips.archive import OnDisk


@dataclass(frozen=True)
class Place:
    """A file or a folder of loose files, and how the catalog spells its path."""

    path: str
    root: str
    relative: str
    format: str | None = None
    """Where its name or content would not tell it."""
    members: Members | None = None
    """Of a folder."""

    def stat(self, lookup: Lookup) -> Stamp:
        if self.format and self.members and (folder := formats.get(self.format).folder):
            return folder.stat(self.path, self.relative, self.members, lookup)
        return storage.stat(self.path, lookup)

    def survey(self, lookup: Lookup) -> tuple[Stamp, dict[str, Any]]:
        """The stamp with its hash, and what the layout must note before a scan."""
        if self.format and self.members and (folder := formats.get(self.format).folder):
            return folder.survey(self.path, self.relative, self.members, lookup)
        return storage.stamp(self.path, lookup), {}


@dataclass(frozen=True)
class PartTask:
    place: Place
    before: Stamp | None
    """What the catalog has, if anything."""
    redo: bool
    """Index it even if it is unchanged."""
    companions: str = ""
    """The end of its recipe, which differs when a file that it depends on does."""
    named: Seen | None = None
    """For a shard of a dataset with --files: what the files that it names were."""
    whole_hash: str = ""
    """That of every byte, if the catalog has one."""


@dataclass(frozen=True)
class ShardTask:
    shard: str
    parts: dict[str, PartTask]
    """The shard's own file under the name '', then its sidecars."""
    rows: int | None
    size: int

    def afresh(self) -> "ShardTask":
        """The same files, as a shard that the catalog has never seen."""
        parts = {part: replace(todo, before=None, redo=True) for part, todo in self.parts.items()}
        return replace(self, parts=parts, rows=None)


@dataclass(frozen=True)
class Rules:
    """What holds for all shards of a build."""

    format: str | None
    options: Options
    sidecars_only: bool
    skip_bad_rows: bool
    named: Mapping[str, bool]
    """By column name: whether the user made it payload."""
    decided: Mapping[tuple[str, str], bool]
    """By part and field: whether earlier shards made it payload."""
    homes: Mapping[str, tuple[Home, str]]
    """By column of paths: its folder, as it is recorded and as a path."""
    build: str = ""
    """It differs from build to build."""
    has_key_split: bool = False
    allowance: Allowance | None = None

    def choice(self, part: str, field: str) -> bool | None:
        for name in (f"{part}_{field}", part) if part else (row_name(field, ()),):
            if name in self.named:
                return self.named[name]
        return self.decided.get((part, field))


@dataclass
class PartScan:
    place: Place
    stamp: Stamp
    format: str = ""
    layout: Layout = field(default_factory=Layout)
    index: FileIndex | None = None
    """None if only the file's time or place is new."""
    companions: str = ""
    named: Seen | None = None


@dataclass
class ShardScan:
    shard: str
    rows: int = 0
    is_new: bool = False
    """It is new or has changed, and so gets a new id."""
    parts: dict[str, PartScan] = field(default_factory=dict)
    bad_rows: dict[int, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    error: ShardcatError | None = None

    def fields(self) -> dict[tuple[str, str], FieldIndex]:
        """What was indexed, by part and field."""
        indexes = ((part, found.index) for part, found in self.parts.items() if found.index)
        return {(part, name): f for part, index in indexes for name, f in index.fields.items()}

    def choices(self) -> dict[tuple[str, str], bool]:
        """Whether each field was made payload, where its values could tell."""
        return {key: f.payload for key, f in self.fields().items() if f.payload is not None}


def scan_shard(rules: Rules, task: ShardTask, threads: int = 1) -> ShardScan:
    """What is new about a shard and its sidecars. A bad file is a result, not an exception.

    The machine's failure is an exception.
    """
    scan, todo = ShardScan(task.shard), task.parts[""]
    try:
        for part, todo in task.parts.items():
            with reading(todo.place.path, "a sidecar" if part else "a shard"), ExitStack() as stack:
                _scan_part(rules, part, todo, scan, 1 if part else threads, stack)
        if _has_new_count(task, scan):
            return scan_shard(rules, task.afresh(), threads)
        _count_rows(task, scan)
        _check_ids(rules, scan)
    except Exception as error:
        raise_if_machine(error, todo.place.path)
        if not isinstance(error, ShardcatError):
            raise
        # A copy, since the traceback would keep the file mapped.
        scan.error, scan.parts = type(error)(str(error)), {}
    return scan


def _scan_part(
    rules: Rules, part: str, todo: PartTask, scan: ShardScan, threads: int, stack: ExitStack
) -> None:
    path, before = todo.place.path, None if scan.is_new else todo.before
    lookup = Hashing()  # A snapshot, so an object cannot change part-way through.
    stamp = todo.place.stat(lookup)
    same = before is not None and stamp.looks_like(before)
    if before and same and not (todo.redo or todo.named):
        scan.parts[part] = PartScan(todo.place, before)
        return
    # A shard that has been scanned may only have a new time, which takes a look to tell.
    may_be_same = before is not None and bool(before.hash) and before.size == stamp.size
    if not part and rules.sidecars_only and not todo.place.members and not may_be_same:
        name = todo.place.format or rules.format or formats.by_name(path)
        if name is None:
            raise ShardcatError(f"The name of {path} does not tell its format. Pass --format.")
        scan.is_new = not same
        # Text compresses to about a third. The estimate only serves to foresee a full cache.
        is_packed = compression.is_named(path) or path.lower().endswith((".tgz", ".parquet"))
        size = stamp.size * (3 if is_packed else 1)
        layout = Layout(cached=True, cache_bytes=size)
        scan.parts[part] = PartScan(todo.place, stamp, name, layout, FileIndex(-1), todo.companions)
        return
    file = File(path, rules.options.of_part(part), is_shard=not part, lookup=lookup)
    file.has_given_format = rules.format is not None
    file.has_given_key_split = rules.has_key_split
    file.skipped = {} if rules.skip_bad_rows and not part else None
    stamp, file.layout.extra = todo.place.survey(lookup)
    same = same or (before is not None and stamp.hash == before.hash)
    scan.is_new = scan.is_new or not (part or same)
    # A large file's hash is sampled, so with a new time it is scanned, and may prove to be new.
    is_sure = stamp.size <= storage.WHOLE_HASH_BYTES or bool(before and stamp.looks_like(before))
    is_current = same and not todo.redo and is_sure
    if is_current and not todo.named:
        scan.parts[part] = PartScan(todo.place, stamp)
        return
    name = todo.place.format or formats.detect(path, None if part else rules.format, lookup)
    if others := companion_stamps(path, name, lookup):
        file.layout.extra["companions"] = list(map(astuple, others.values()))
        if list(others) != list(range(len(others))):
            file.layout.extra["companions_at"] = list(others)
    member = None if todo.place.members else zips.member(path, lookup)
    is_sampled = stamp.size > storage.WHOLE_HASH_BYTES and not (todo.place.members or member)
    whole = lookup.watch(path) if is_sampled and not is_url(path) else None
    leaver = rules.allowance.leaver(file, stamp, stack) if rules.allowance and not part else None
    keep = leaver.add if leaver else None
    index = index_file(file, name, partial(rules.choice, part), threads, keep)
    if member:
        _note_member(file, name, member, index)
    seen = None
    if todo.named:
        named = NamedFiles(file, formats.get(name), index, rules.homes, rules.build)
        if is_current and named.times == todo.named.times:
            scan.parts[part] = PartScan(todo.place, stamp)
            return
        seen = named.record()
        scan.is_new |= seen.content != todo.named.content
    if not part:
        spans.note_spans(file, formats.get(name), index, rules.homes, rules.options.span)
    is_indexed = bool(part) and not any(found.payload for found in index.fields.values())
    if whole and (todo.whole_hash or is_indexed or _was_read_whole(file, stamp, index, whole)):
        with storage.open_file(path) as rest:
            now = file.layout.extra[WHOLE_HASH] = whole.finish(rest)
        scan.is_new |= not part and todo.whole_hash not in ("", now)
    if not todo.place.stat(lookup).looks_like(stamp):
        raise file.bad("changed while it was scanned", "Build again once it is complete.")
    if file.skipped:
        if len(file.skipped) == index.rows > 1:
            raise ShardcatError(f"{file.skipped[0]} No row of the file is good.")
        scan.bad_rows, file.layout.extra["bad_rows"] = file.skipped, sorted(file.skipped)
    if part and formats.get(name).parse:
        # A manifest holds one offset a row, the shard's, so a text sidecar is read from the cache.
        file.layout.cached, file.layout.cache_bytes = True, file.layout.cache_bytes or stamp.size
    if leaver:
        leaver.publish(todo.place.root, todo.place.relative, name, index.rows)
    scan.parts[part] = PartScan(todo.place, stamp, name, file.layout, index, todo.companions, seen)
    scan.warnings += file.warnings
    scan.remarks += file.remarks


def _was_read_whole(file: File, stamp: Stamp, index: FileIndex, whole: WholeHash) -> bool:
    """Whether the scan streamed the file, decoded it, or checked the text that is most of it."""
    texts = sum(found.bytes for found in index.fields.values() if _holds_text(found))
    is_decoded = file.layout.cached and file.layout.cache_bytes > stamp.size // 2
    return is_decoded or max(whole.seen.done, texts) > stamp.size // 2


def _holds_text(found: FieldIndex) -> bool:
    return found.kind != "image" and "string" in str(found.type)


def _note_member(file: File, format: str, member: zips.Member, index: FileIndex) -> None:
    """A deflated member has no random access. A stored one may have been mapped, unchecked."""
    layout, version = file.layout, member.archive.version
    if not member.is_stored:
        layout.cached, layout.cache_bytes = True, layout.cache_bytes or member.entry.size
        index.spans = None
    if isinstance(version, OnDisk):
        for path in file.path, *formats.get(format).companions(file.path):
            if storage.is_file(path) and (each := zips.member(path, file.lookup)):
                each.check_once()
        layout.extra[ZIP_TIME] = version.mtime_ns


def companion_stamps(path: str, format: str, lookup: Lookup) -> dict[int, Stamp]:
    """Of those of a shard's `companions` that exist, by their places among them."""
    others = enumerate(formats.get(format).companions(path))
    return {
        at: storage.stamp(other, lookup) for at, other in others if storage.is_file(other, lookup)
    }


def _has_new_count(task: ShardTask, scan: ShardScan) -> bool:
    """Whether a mended sidecar contradicts the count that an unopened shard was given."""
    before = task.parts[""].before
    counts = {part.index.rows for part in scan.parts.values() if part.index} - {-1, task.rows}
    return bool(counts) and not scan.is_new and before is not None and not before.hash


def _count_rows(task: ShardTask, scan: ShardScan) -> None:
    own = task.parts[""].place.path
    counts = {
        p.place.path: p.index.rows for p in scan.parts.values() if p.index and p.index.rows >= 0
    }
    if not scan.is_new and task.rows is not None and counts.setdefault(own, task.rows) != task.rows:
        raise ShardcatError(
            f"{own} has {counts[own]:,} rows but was indexed with {task.rows:,}. "
            "Run `catalog drop` on its dataset and build it again."
        )
    leader = own if own in counts else next(iter(counts))
    scan.rows, is_table = counts[leader], formats.by_name(leader) in ("csv", "tsv")
    for path, rows in counts.items():
        if rows != scan.rows:
            raise ShardcatError(
                f"{path} has {rows:,} rows but {leader} has {scan.rows:,}. Recompute the sidecar"
                + (", or fill in the table's empty lines, which are no rows." if is_table else ".")
            )


def _check_ids(rules: Rules, scan: ShardScan) -> None:
    """Rows pair by position. So a sidecar that has the shard's ids must have them in order."""
    own = scan.parts[""]
    for part, found in scan.parts.items():
        if not (part and found.index and (theirs := found.index.fields.get("id"))):
            continue
        index = own.index
        if index is None and rules.decided.get(("", "id")) is False and own.stamp.hash:
            file = File(own.place.path, rules.options, skipped={} if rules.skip_bad_rows else None)
            if not own.place.members:
                name = own.place.format or formats.detect(file.path, rules.format)
                index = index_file(file, name, lambda field: field != "id" or None)
        ours = index.fields.get("id") if index else None
        if ours and not (ours.payload or theirs.payload):
            sidecars.check_order(own.place.path, ours.values, found.place.path, theirs.values)
