"""Decide whether a shard's rows are spans of their recordings, and note it in its layout."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import asdict, replace
from itertools import islice
from typing import Any, Literal

import pyarrow as pa

from catalog.build.index_file import FieldIndex, FileIndex
from catalog.build.path_columns import MIXED
from catalog.db.connection import Connection, scalar
from catalog.db.records import Dataset
from catalog.options import Kind, Names
from loaders.arrays.columns import is_number
from loaders.arrays.names import JSON_FIELD, row_name
from loaders.errors import RowError, ShardcatError, UsageError, unknown
from loaders.formats.base import File, Format
from loaders.formats.loose.named import Named
from loaders.formats.loose.path_column import Finder, Home, values_in
from loaders.formats.spans import KEY, Spans, names_an_end, with_recordings
from loaders.media.sniff import is_recording, may_be_image, medium_of
from loaders.media.span import Span, opened
from loaders.storage import paths
from loaders.threads import REQUESTS_AT_ONCE, ordered_map

NONE = "none"
_USUAL = "offset,duration"
_RECORDED = "audio", "video"
_SNIFFED, _HEAD_BYTES = 8, 64
_PADDING, _ROUNDING = 0.5, 0.1
"""Seconds by which a cut file may differ from its span, and by which any time may be off."""


def _spelled(given: Names, flag: str) -> str:
    names = given.split(",") if isinstance(given, str) else list(given)
    if names != [NONE] and (len(set(names)) != 2 or len(names) != 2 or not all(names)):
        raise UsageError(
            f"{flag} is {given!r}. Give two columns of seconds, as in start,duration, or {NONE}."
        )
    return ",".join(name.strip() for name in names)


OPTION = Kind("str | Sequence[str]", "START,DURATION", _spelled)


def note_spans(
    file: File,
    format: Format,
    index: FileIndex,
    homes: Mapping[str, tuple[Home, str]],
    given: str | None,
) -> None:
    """For a shard that has been indexed, and whose files have been found. `given` is --span."""
    if given == NONE or file.options.edition < 3:
        return
    # A tar's member has a name before a key of its JSON member does.
    fields = {row_name(f, ()): f for f in sorted(index.fields, key=lambda f: JSON_FIELD not in f)}
    names = (given or _USUAL).split(",")
    if not (any if given else all)(name in fields for name in names):
        return
    folders = {fields[name]: folder for name, (_, folder) in homes.items() if name in fields}
    shard = _Shard(file, format, index, folders)
    if not (media := [field for field in index.fields if shard.has_recordings(field)]):
        return
    for name in names:
        if name in fields and not _are_seconds(kind := index.fields[fields[name]].type):
            raise ShardcatError(
                f"{file.path} has {kind} in {name!r}, and a span takes numbers of seconds. Give "
                f"--span two such columns, or for whole files, pass --span {NONE}."
            )
    start, length = (fields.get(name, name) for name in names)
    spans = Spans(start, length, sorted(media), names_an_end(names[1]))
    cut = [] if given else [field for field in media if shard.is_cut_already(field, spans)]
    for field in media:
        file.remarks.append(_remark(row_name(field, ()), names, field in cut, bool(given)))
    if left := sorted(set(media) - set(cut)):
        file.layout.extra[KEY] = asdict(replace(spans, media=left))


def _are_seconds(kind: pa.DataType) -> bool:
    others = pa.types.is_null, pa.types.is_decimal, pa.types.is_duration
    return is_number(kind) or any(is_it(kind) for is_it in others)


def _remark(column: str, names: list[str], is_cut_already: bool, is_given: bool) -> str:
    start, length = names
    if is_cut_already:
        return f"The files of {column!r} are as long as {length!r} says, so none is cut again."
    reach = f"up to {length!r}" if names_an_end(length) else f"for {length!r} seconds"
    other = "" if is_given else f" For whole files, pass --span {NONE}."
    return f"A row's {column!r} is the span of its file from {start!r}, {reach}.{other}"


def check_given(connection: Connection, dataset: Dataset, given: str | None) -> None:
    """Refuse a --span that names no column of the shards, or that cuts nothing."""
    if given is None or given == NONE:
        return
    own = [dataset.settings.stored_name(c.name) for c in dataset.columns if not c.part]
    for name in given.split(","):
        if name not in own:
            raise unknown("column", name, f"For --span, the dataset {dataset.name!r}", own)
    files = f"_index.files JOIN _index.shards USING (shard_id) WHERE dataset_id = {dataset.id}"
    if not scalar(connection, f"SELECT bool_or(contains(extra, ?)) FROM {files}", f'"{KEY}"'):
        raise UsageError(
            f"--span has no effect on {dataset.name!r}, which has no sound or video. If a column "
            "has their paths, pass --files COL=DIR too."
        )


class _Shard:
    def __init__(
        self, file: File, format: Format, index: FileIndex, folders: Mapping[str, str]
    ) -> None:
        """`folders` has that of each field of paths."""
        self._file, self._format, self._index, self._folders = file, format, index, folders

    def has_recordings(self, field: str) -> bool:
        """By the files' extensions, and where those say nothing, by the first few files' bytes."""
        found = self._index.fields[field]
        is_member = found.payload and pa.types.is_null(found.type)
        if found.kind in _RECORDED or (is_member and medium_of(f"_.{field}") in _RECORDED):
            return True
        if found.kind not in ("", "image?", MIXED) or not (is_member or _may_hold_files(found)):
            return False
        rows = islice((some for some in self._sources(field) if some is not None), _SNIFFED)
        return any(_is_recording(source) for some in rows for source in some)

    def is_cut_already(self, field: str, spans: Spans) -> bool:
        """Whether the starts only tell where the files were taken from.

        Most files must then be as long as their spans, and so too short for them. A single file
        that is longer, and has room for its span, shows that they are whole recordings.
        """
        start, length = (self._index.fields[name] for name in (spans.start, spans.length))
        if start.payload or length.payload or not any(starts := start.values.to_pylist()):
            return False

        def late_rows() -> Iterator[tuple[bytes | Named, Span]]:
            for *times, sources in zip(
                starts, length.values.to_pylist(), self._sources(field), strict=False
            ):
                with suppress(RowError):
                    if sources and (span := spans.span(*times)) and span.start and span.seconds:
                        yield sources[0], span

        is_remote = paths.is_url(self._folders.get(field, self._file.path))
        verdicts, votes = ordered_map(_verdict, late_rows(), REQUESTS_AT_ONCE * is_remote), 0
        with closing(verdicts):
            try:
                for verdict in verdicts:
                    if verdict == "recording":
                        return False
                    votes += {"clip": 1, "either": -1, None: 0}[verdict]
            except UsageError:  # The extra is not installed. If they are clips, reading says so.
                return False
        return votes > 0

    def _sources(self, field: str) -> Iterator[list[bytes | Named] | None]:
        """Each row's files, or None if it has no value."""
        file, format, folder = self._file, self._format, self._folders.get(field)
        pieces = range(len(file.layout.pieces))
        batches = (batch for piece in pieces for batch in format.batches(file, piece, {field}))
        for value in values_in(batches, format, file, field):
            found: list[bytes | Named] = []
            with suppress(RowError):
                if folder is not None:
                    value = Finder.of(file, field, folder).pointing(value, False, file)
                with_recordings(value, os.path.dirname(file.path), found.append)
            yield None if value is None or (type(value) is list and not value) else found


def _may_hold_files(found: FieldIndex) -> bool:
    return found.kind == MIXED or may_be_image(found.type) or "binary" in str(found.type)


def _is_recording(source: bytes | Named) -> bool:
    if isinstance(source, Named) and source.medium:
        return True
    with suppress(RowError), opened(source) as recording:
        return is_recording(recording.part(0, _HEAD_BYTES))
    return False


def _verdict(row: tuple[Any, Span]) -> Literal["recording", "clip", "either"] | None:
    """What a file's length says that it is. None if it cannot be read."""
    from loaders.media.measure import declared_seconds  # It would slow every command's start.

    source, span = row
    try:
        with opened(source) as recording:
            length = declared_seconds(recording)
    except RowError:
        return None
    if length is None:
        return None
    spare, lack = length - (span.seconds or 0), span.end - length
    if spare > _PADDING and lack <= _ROUNDING:
        return "recording"
    return "clip" if abs(spare) <= _PADDING and lack > abs(spare) + _ROUNDING else "either"
