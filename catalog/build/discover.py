"""Which of the files under a path are shards, and which sidecar goes with each."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from catalog.build.targets import Target
from catalog.jobs.progress import log
from loaders import formats, storage
from loaders.errors import ShardcatError, UnreadableError, listed
from loaders.formats.compression import split_name
from loaders.storage import paths as urls
from loaders.units import plural

_MINOR = tuple(suffix for format in formats.FORMATS.values() for suffix in format.minor_suffixes)
_LOOSE = {name: format.folder for name, format in formats.FORMATS.items() if format.folder}


def find_shards(target: Target, format_name: str | None, sidecars: Collection[str]) -> list[str]:
    """The shards among a target's files. A file that is named outright is always one."""
    if storage.is_file(target.base):
        return [target.base]
    files = [path for path in target.files() if path not in sidecars]
    by_format: dict[str | None, list[str]] = defaultdict(list)
    for path in files:
        by_format[formats.by_name(path)].append(path)
    unknown = [path for path in by_format.pop(None, []) if not _is_note(path)]
    if format_name:
        # Files with no known extension, or another format's, are meant only if no others are.
        alone = [path for paths in by_format.values() for path in paths if len(by_format) == 1]
        return by_format.get(format_name) or alone or unknown
    if not by_format:
        return [path for path in unknown if _has_known_content(path)]
    known = [path for paths in by_format.values() for path in paths]
    loose = {name: by_format.pop(name) for name in _LOOSE if name in by_format}
    notes = {note for name in loose for note in _LOOSE[name].notes}
    known = [path for path in known if os.path.basename(path) not in notes]
    chosen = max(loose.values(), key=len, default=[])
    if by_format and 2 * len(chosen) <= len(known):
        others = set(known).difference(*loose.values())
        chosen = [path for path in known if path in others and not path.lower().endswith(_MINOR)]
        chosen = chosen or max(by_format.values(), key=lambda paths: sum(map(_size, paths)))
        _refuse_twins(chosen)
    if left_out := sorted({*known, *unknown} - set(chosen)):
        log.warning(
            "Took the %s files, and left out %s of other formats: %s. To index those, build "
            "their own folders as datasets, or pass --format.",
            listed(dict.fromkeys(map(formats.by_name, chosen))),
            plural(len(left_out), "file"),
            listed((urls.relative(path, target.base) for path in left_out), 3),
        )
    return chosen


def _is_note(path: str) -> bool:
    name = os.path.basename(path).lower()
    notes = (".md", ".yaml", ".yml", ".py", ".sh", ".log", ".crc", ".idx", ".lineidx", ".8b")
    clutter = (".toml", ".lock", ".md5", ".sha256", ".ipynb", "thumbs.db", "desktop.ini")
    ours = (".manifest", ".duckdb", ".wal")
    return name.startswith(("readme", "license")) or name.endswith(notes + clutter + ours)


def _has_known_content(path: str) -> bool:
    try:
        return bool(formats.detect(path))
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


def sidecar_files(target: Target) -> list[str]:
    return [path for path in target.files() if formats.by_name(path) not in (None, *_LOOSE)]


def pair(
    name: str, target: Target, files: list[str], shards: Mapping[str, str]
) -> dict[str, str | ShardcatError]:
    """For each shard, given as {name: path}: its sidecar, or why it has none."""
    stems = {shard: split_name(path)[0] for shard, path in shards.items()}
    uses, own = Counter(stems.values()), set(shards.values())
    by_stem: dict[str, list[str]] = defaultdict(list)
    for path in files:
        stem = split_name(path)[0]
        while stem not in uses and "__" in stem:
            stem = stem.rpartition("__")[0]
        by_stem[stem] += [] if path in own else [path]
    pairs: dict[str, str | ShardcatError] = {}
    # `*.npy` and `*_choice.npy` say all that follows the stem.
    suffix = target.glob[1:] if re.fullmatch(r"\*[^*?\[/]+", target.glob) else None
    present = set(files) - own
    for shard, stem in stems.items():
        exact = os.path.join(target.base, os.path.dirname(shard), f"{stem}{suffix}")
        found = [exact] if suffix and exact in present else by_stem[stem]
        if uses[stem] > 1 or len(found) > 1:
            # Stems repeat across folders, so the folder has to agree as well.
            mirror = urls.resolve(target.folder, os.path.dirname(shard))
            agreeing = [path for path in found if os.path.dirname(path) == mirror]
            found = agreeing or (found if uses[stem] == 1 else [])
        if len(found) == 1:
            pairs[shard] = found[0]
        elif found:
            pairs[shard] = ShardcatError(
                f"{shards[shard]} has {len(found)} {name!r} sidecars: {listed(found)}. "
                "Give --sidecar a glob that matches one for each shard."
            )
        else:
            pairs[shard] = ShardcatError(
                f"{shards[shard]} has no {name!r} sidecar: nothing in {target} is named "
                f"{os.path.join(os.path.dirname(shard), stem)}.* or {stem}__*. Add it."
            )
    return pairs
