"""Which of the files under a path are shards."""

import os
from collections import defaultdict
from collections.abc import Collection
from itertools import chain

from catalog.build.layouts import LAYOUTS
from catalog.build.layouts.base import Listing
from catalog.jobs.progress import log
from loaders import formats, storage
from loaders.errors import ShardcatError, UnreadableError, listed
from loaders.formats.base import Options
from loaders.formats.compression import split_name
from loaders.storage import paths as urls
from loaders.units import plural

_MINOR = tuple(suffix for format in formats.FORMATS.values() for suffix in format.minor_suffixes)
_LOOSE = {name: format.folder for name, format in formats.FORMATS.items() if format.folder}
_SNIFFED = 8

Groups = dict[str, list[str]]
"""Files by the format that their names, or an index beside them, suggest."""


def find_shards(listing: Listing, options: Options, before: Collection[str]) -> list[str]:
    """The shards among a folder's files. `before` are the formats that the dataset has."""
    for layout in LAYOUTS:
        layout(listing)
    names = {
        path: formats.by_index(path, options) or formats.by_name(path) for path in listing.files
    }
    companions = {
        other
        for path, name in names.items()
        if name
        for other in formats.get(name).companions(path)
    }
    groups: Groups = defaultdict(list)
    unknown: list[str] = []
    for path, name in names.items():
        is_aside = name is None or formats.get(name).is_last_resort
        if path not in companions and not (is_aside and _is_note(path)):
            (groups[name] if name else unknown).append(path)
    if listing.format:
        return _as_given(listing, listing.format, groups, unknown)
    chosen = _choose(groups, unknown, before)
    taken = {name for path in chosen if (name := names[path])}
    notes = {note for name in taken & _LOOSE.keys() for note in _LOOSE[name].notes}
    others = {*unknown, *(path for paths in groups.values() for path in paths)}.difference(chosen)
    if taken and (rest := sorted(p for p in others if os.path.basename(p) not in notes)):
        listing.left_out.append(("of other formats", rest))
        log.warning(
            "Took the %s files, and left out %s of other formats: %s. %s",
            listed(sorted(taken)),
            plural(len(rest), "file"),
            listed((urls.relative(path, listing.base) for path in rest), 3),
            _advice(chosen, rest),
        )
    return chosen


def warn_of_named(listing: Listing) -> None:
    """A file that is named outright is always a shard, even where its folder says otherwise."""
    for layout in LAYOUTS:
        layout(listing)
    for what, paths in listing.left_out:
        log.warning(
            "Took %s as named, but such files are %s. Give their folder to leave them out.",
            listed(paths, 3),
            what,
        )
    listing.left_out, listing.decided, listing.note = [], [], ""


def _as_given(listing: Listing, name: str, groups: Groups, unknown: list[str]) -> list[str]:
    format = formats.get(name)
    if format.folder and not format.suffixes:  # Any file may be part of a row.
        return [
            p
            for paths in (unknown, *groups.values())
            for p in paths
            if os.path.basename(p) not in format.folder.notes
        ]
    if name in groups:
        return groups[name]
    files = chain(unknown, *groups.values())
    if own := [path for path in files if split_name(path)[1] in format.minor_suffixes]:
        return sorted({*own, *unknown})
    # Files of another format's name, or of none, are meant only if no others are.
    usual = {n: paths for n, paths in groups.items() if not formats.get(n).is_last_resort}
    if len(usual) == 1:
        return next(iter(usual.values()))
    alike = [g for n, g in usual.items() if set(formats.get(n).options) & set(format.options)]
    rest = [path for n, paths in groups.items() if n not in usual for path in paths]
    return sorted(unknown + rest) or (alike[0] if len(alike) == 1 else [])


def _choose(groups: Groups, unknown: list[str], before: Collection[str]) -> list[str]:
    last = {name: paths for name, paths in groups.items() if formats.get(name).is_last_resort}
    usual = {name: paths for name, paths in groups.items() if name not in last}
    notes = {note for name in groups.keys() & _LOOSE.keys() for note in _LOOSE[name].notes}
    known = [p for paths in usual.values() for p in paths if os.path.basename(p) not in notes]
    if known or (usual and not last) or set(before) & usual.keys():
        return _among_usual(usual)
    # Shards may have no extension, or a wrong one such as `.txt` for JSON lines.
    unnamed = [path for path in unknown if _has_known_content(path)]
    unnamed += [path for paths in last.values() for path in misnamed(paths, before)]
    if unnamed or not last:
        return unnamed
    return (
        max(last.values(), key=lambda paths: sum(map(_size, paths)))
        if len(last) > 1
        else next(iter(last.values()))
    )


def misnamed(paths: list[str], before: Collection[str]) -> list[str]:
    """Those that are named as loose files, if the first few of them prove to be shards."""
    names = {n for n in _LOOSE if formats.get(n).is_last_resort and n not in before}
    some = [path for path in paths if formats.by_name(path) in names]
    return some if all(map(_has_known_content, some[:_SNIFFED])) else []


def _among_usual(groups: Groups) -> list[str]:
    loose = {name: paths for name, paths in groups.items() if name in _LOOSE}
    tables = [paths for name, paths in groups.items() if name not in loose]
    notes = {note for name in loose for note in _LOOSE[name].notes}
    others = [path for paths in tables for path in paths if os.path.basename(path) not in notes]
    most = max(loose.values(), key=len, default=[])
    if len(most) > len(others) or not others:
        return most
    chosen = [path for path in others if not path.lower().endswith(_MINOR)]
    chosen = chosen or max(tables, key=lambda paths: sum(map(_size, paths)))
    _refuse_twins(chosen)
    return chosen


def _advice(chosen: list[str], rest: list[str]) -> str:
    def stems(paths: list[str]) -> set[str]:
        return {os.path.splitext(path)[0] for path in paths}

    paired = len(stems(chosen) & stems(rest)) + len(rest) - len(stems(rest))
    if 3 * paired > len(rest):
        return "To make one row of the files that share a name, pass --format files."
    if (
        any(formats.by_name(path) in _LOOSE for path in rest)
        and formats.by_name(chosen[0]) not in _LOOSE
    ):
        return "If a column has their paths, pass --files COLUMN=FOLDER. For them alone: --format."
    return "To index those, build their own folders as datasets, or pass --format."


def _is_note(path: str) -> bool:
    name = os.path.basename(path).lower()
    notes = (".md", ".yaml", ".yml", ".py", ".sh", ".log", ".crc", ".idx", ".lineidx", ".8b")
    clutter = (".toml", ".lock", ".md5", ".sha256", ".ipynb", "thumbs.db", "desktop.ini")
    ours = (".manifest", ".duckdb", ".wal")
    return name.startswith(("readme", "license")) or name.endswith(notes + clutter + ours)


def _has_known_content(path: str) -> bool:
    try:
        return formats.detect(path) not in _LOOSE
    except (ShardcatError, OSError) as error:
        if urls.is_url(path) and isinstance(error, OSError | UnreadableError):
            raise  # A store's failure says nothing of what the file is.
        return False


def _size(path: str) -> int:
    return storage.stat(path).size if storage.is_file(path) else 0


def _refuse_twins(paths: list[str]) -> None:
    """`00000.tar` beside `00000.parquet` is one shard and its description, not two shards."""
    seen: dict[tuple[str, str], str] = {}
    for path in paths:
        twin = seen.setdefault((os.path.dirname(path), split_name(path)[0]), path)
        if twin != path:
            raise ShardcatError(
                f"{twin} and {path} look like the same shard in two forms. "
                "Choose one with --format or a glob."
            )
