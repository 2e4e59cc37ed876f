"""The options of a build, and how they combine with those that the dataset was built with."""

import codecs
import csv
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Annotated

from catalog.build import renaming, revisions, spans
from catalog.build.scan import Place
from catalog.build.targets import Target, is_inside
from catalog.db.records import Dataset, Pattern, Settings
from catalog.options import (
    COLUMN,
    COLUMNS,
    COUNT,
    INTEGER,
    NAMED_PATHS,
    SWITCH,
    TEXT,
    Kind,
    Names,
    Option,
    Parallel,
    PathLike,
    one_of,
)
from loaders import formats, storage
from loaders.arrays.names import free_name
from loaders.errors import ShardcatError, UsageError, listed
from loaders.formats.base import EDITION, Options
from loaders.storage import LIVE, Lookup
from loaders.storage import paths as urls
from loaders.storage.roots import Root


def _codec_name(encoding: str, flag: str) -> str | None:
    """One spelling for each encoding, and None for UTF-8."""
    try:
        b"a".decode(encoding or "utf-8", "ignore")
    except (LookupError, ValueError):
        raise UsageError(
            f"{flag} is {encoding!r}. Give a text encoding, such as cp1252 or shift_jis."
        ) from None
    name = codecs.lookup(encoding or "utf-8").name
    return None if name in ("utf-8", "utf-8-sig") else name


def _header(names: Names, flag: str) -> list[str]:
    return next(csv.reader([names])) if isinstance(names, str) else list(names)


def _ranges(given: Sequence[Names], flag: str) -> list[tuple[str, str]]:
    ranges = [_header(ends, flag) for ends in ([given] if isinstance(given, str) else given)]
    for ends in ranges:
        if len(ends) != 2:
            raise UsageError(f"{flag} is {','.join(ends)!r}. Give two shards, as FIRST,LAST.")
    return [(first, last) for first, last in ranges]


def _targets(paths: Mapping[str, PathLike], flag: str) -> dict[str, Target]:
    return {name: Target.parse(path) for name, path in paths.items()}


_ENCODING = Kind("str", "NAME", _codec_name)
_HEADER = Kind("str | Sequence[str]", "A,B,C", _header)
_NEW_NAMES = replace(NAMED_PATHS, accepts="Mapping[str, str]")
_TARGETS = replace(NAMED_PATHS, convert=_targets)


@dataclass(frozen=True, kw_only=True)
class Request(Parallel):
    """What `build` is asked for. What is None or empty was not given.

    A field with the name of one in the formats' `Options` is handed to the format, and remembered.
    """

    paths: Sequence[Target]
    name: Annotated[
        str | None,
        Option(
            TEXT,
            "The dataset's name. With no PATH, that dataset is brought up to date.  "
            "[default: the folder's name]",
        ),
    ] = None
    format: Annotated[
        str | None,
        Option(
            one_of(*formats.NAMES),
            "Read every shard as this format.  [default: told from each file]",
        ),
    ] = None
    config: Annotated[
        str | None,
        Option(
            TEXT,
            "Of the configs in a hub dataset's README.md, take this one's files.  "
            "[default: the default config]",
            "NAME",
        ),
    ] = None
    add: Annotated[bool, Option(SWITCH, "Extend the dataset with these paths.")] = False
    replace: Annotated[
        bool,
        Option(
            SWITCH,
            "Make these paths and options the dataset's only ones, as after the data has moved. "
            "Shards with the same names and content keep their ids and annotations.",
        ),
    ] = False
    prune: Annotated[
        bool,
        Option(
            SWITCH,
            "Forget shards that are no longer on disk. Without it they stay, with a warning, so "
            "that an unmounted disk erases nothing.",
        ),
    ] = False
    between: Annotated[
        Sequence[tuple[str, str]],
        Option(
            Kind("Sequence[str | tuple[str, str]]", "FIRST,LAST", _ranges, repeats=True),
            "Of the new shards, take only those whose names are from FIRST to LAST, in natural "
            "order. It applies to one run, and may be repeated.",
        ),
    ] = field(default_factory=list)
    sidecars: Annotated[
        Mapping[str, Target],
        Option(
            _TARGETS,
            "Add the column NAME from files that match the shards, file for file and row for "
            "row. May be repeated.",
            "NAME=DIR_OR_GLOB",
            keyword="sidecar",
        ),
    ] = field(default_factory=dict)
    sidecars_only: Annotated[
        bool,
        Option(
            SWITCH,
            "Count rows by the sidecars, and open no shard. Such a shard has no hash, so a new "
            "modification time counts as a change.",
        ),
    ] = False
    tokens: Annotated[
        str | None,
        Option(
            COLUMN,
            "The column of token counts or token lists, which SQL shows as `tokens`. It may be "
            "a struct's field, as meta.count.  [default: a column named tokens]",
        ),
    ] = None
    domain: Annotated[
        str | None,
        Option(
            COLUMN,
            "The column that SQL shows as `domain`. It may be a struct's field, as "
            "meta.source.  [default: a column named domain]",
        ),
    ] = None
    index: Annotated[
        Sequence[str],
        Option(
            COLUMNS,
            "Copy this column into the catalog, for SQL to read, however large its values. May "
            "be repeated.  [default: numbers, short text and short lists]",
        ),
    ] = field(default_factory=list)
    payload: Annotated[
        Sequence[str],
        Option(
            COLUMNS,
            "Leave this column in the shards, so that SQL has only COL_length. May be "
            "repeated.  [default: images, tensors, text that averages over 256 bytes, binary "
            "over 64 bytes and lists over 32 items]",
        ),
    ] = field(default_factory=list)
    columns: Annotated[
        list[str],
        Option(
            _HEADER,
            "Names for the cells of a header-less TSV or CSV, for a .pt tuple's items, or for a "
            "bare array.",
        ),
    ] = field(default_factory=list)
    base64: Annotated[
        list[str], Option(COLUMNS, "Decode this TSV column from base64 to bytes. May be repeated.")
    ] = field(default_factory=list)
    header: Annotated[
        int | None,
        Option(
            INTEGER,
            "The line at which a CSV's or TSV's header ends, with any title and units. All below "
            "it is rows.  [default: told from each file]",
        ),
    ] = None
    totals: Annotated[
        str | None,
        Option(
            one_of("keep", "drop"),
            "What to do with a CSV's or TSV's last line if it may be totals.  "
            "[default: drop it if it says so and adds up, else refuse]",
        ),
    ] = None
    decimal: Annotated[
        str | None,
        Option(
            one_of(".", ","),
            "The decimal mark in a CSV or TSV. The other, or a space, may then separate "
            "thousands.  [default: told from each file]",
        ),
    ] = None
    text: Annotated[
        list[str],
        Option(COLUMNS, "Keep this CSV or TSV column as it is written. May be repeated."),
    ] = field(default_factory=list)
    window: Annotated[int | None, Option(COUNT, "Cut flat token files into rows of N tokens.")] = (
        None
    )
    dtype: Annotated[
        str | None, Option(TEXT, "The type of the values in raw .bin files, such as uint16.", "T")
    ] = None
    key_split: Annotated[
        str | None,
        Option(
            one_of("first", "last"),
            "Which dot in a tar member's name ends the sample's key.  [default: first, unless "
            "keys seem to hold dots, which is refused]",
        ),
    ] = None
    encoding: Annotated[
        str | None,
        Option(_ENCODING, "The encoding of text files, such as cp1252.  [default: UTF-8]"),
    ] = None
    records: Annotated[
        str | None,
        Option(
            TEXT,
            "Take a JSON file's rows from this key of its top object; '.' takes all that "
            "object's values, and '$' the object as one row.",
            "KEY",
        ),
    ] = None
    files: Annotated[
        Mapping[str, Target],
        Option(
            _TARGETS,
            "This column holds the paths, names or ids of files under DIR. SQL keeps those, and "
            "rows get the files' content. May be repeated.  [default: the columns that name the "
            "pictures, sounds or videos in the table's folder]",
            "COL=DIR",
        ),
    ] = field(default_factory=dict)
    rename: Annotated[
        Mapping[str, str],
        Option(
            _NEW_NAMES,
            "Give a column another name, in SQL and in rows, so that datasets can be mixed. May "
            "be repeated.",
            "OLD=NEW",
        ),
    ] = field(default_factory=dict)
    span: Annotated[
        str | None,
        Option(
            spans.OPTION,
            "A row's sound or video is the part of its file that these columns of seconds give. "
            "The second may be named like `end`, and hold that. `none` keeps whole files.  "
            "[default: offset,duration, unless the files are cut already]",
        ),
    ] = None
    pair: Annotated[
        bool,
        Option(
            SWITCH,
            "Files of one name in folders side by side are one sample, whatever the folders are "
            "called. Tables beside them are left out.",
        ),
    ] = False
    skip_bad_rows: Annotated[
        bool,
        Option(
            SWITCH,
            "Leave out rows that cannot be parsed, and list them in the view `bad_rows`. "
            "Without it, such a row makes its shard bad.",
        ),
    ] = False
    skip_bad: Annotated[
        bool,
        Option(
            SWITCH,
            "Leave out damaged shards, and list them in the view `bad_shards`. Without it, the "
            "build fails once the good shards are indexed.",
        ),
    ] = False

    def __post_init__(self) -> None:
        if self.add and self.replace:
            raise UsageError("--add and --replace exclude each other. Choose one.")
        if not self.paths and (not self.name or self.add or self.replace):
            raise UsageError("Give a path to build from, or the --name of a dataset to update.")
        if both := set(self.index) & set(self.payload):
            raise UsageError(f"{listed(both)} cannot be both --index and --payload. Choose one.")
        self._check_format_options()
        for name in (*self.sidecars, *([] if self.name is None else [self.name])):
            if not name.strip() or not name.isprintable():
                raise UsageError(f"{name!r} cannot be a name. Use visible characters.")

    def _check_format_options(self) -> None:
        dtype, names = self.dtype, self.columns
        if self.window == 0:
            raise UsageError("--window is 0. Give the number of tokens in a row.")
        if dtype is not None and not re.fullmatch(r"u?int(8|16|32|64)|float(16|32|64)", str(dtype)):
            raise UsageError(f"--dtype is {dtype!r}. Give a number type, such as uint16 or int32.")
        if self.header is not None and self.header < 0:
            raise UsageError(
                f"--header is {self.header}. Give a line's number, or 0 for no header."
            )
        if self.records == "":
            raise UsageError("--records is empty. Give a key, or '.' for the top object's values.")
        for column, target in self.files.items():
            if target.glob or target.is_file:
                raise UsageError(f"--files {column} is {target}. Give the folder of its files.")
        if not all(names) or len(set(names)) < len(names):
            raise UsageError(f"--columns is {','.join(names)!r}. Give each column its own name.")

    @property
    def root(self) -> str:
        return urls.common([target.folder for target in self.paths])

    @property
    def dataset_name(self) -> str:
        return self.name or storage.folder_name(self.root) or "data"

    def through(self, lookup: Lookup) -> "Request":
        """The same, with its objects found by `lookup`."""
        paths = [target.through(lookup) for target in self.paths]
        sidecars = {part: target.through(lookup) for part, target in self.sidecars.items()}
        files = {column: target.through(lookup) for column, target in self.files.items()}
        return replace(self, paths=paths, sidecars=sidecars, files=files)

    def pinned(self) -> "Request":
        """The same, with a commit in each URL on the hub, but not in the dataset's name."""
        if not (
            pins := revisions.pin([*self.paths, *self.sidecars.values(), *self.files.values()])
        ):
            return self
        paths = [pins.get(target, target) for target in self.paths]
        sidecars = {part: pins.get(target, target) for part, target in self.sidecars.items()}
        files = {column: pins.get(target, target) for column, target in self.files.items()}
        return replace(self, name=self.dataset_name, paths=paths, sidecars=sidecars, files=files)


def target_of(dataset: Dataset, pattern: Pattern, lookup: Lookup = LIVE) -> Target:
    opens_zips = dataset.settings.options.edition >= 3
    return Target(dataset.path(pattern.root, pattern.path), pattern.glob, lookup, opens_zips)


def place_of(dataset: Dataset, pattern: Pattern, path: str) -> Place:
    """A file that `pattern` matched."""
    root = dataset.roots[pattern.root].path
    relative = (
        path[len(root) + 1 :] if path.startswith(root + os.sep) else urls.relative(path, root)
    )
    return Place(path, pattern.root, relative)


def resolve(request: Request, datasets: Mapping[str, Dataset], lookup: Lookup) -> Dataset:
    """The dataset as it is to be: its roots and settings. Nothing is written."""
    name = request.dataset_name
    old = datasets.get(name)
    others = [dataset for dataset in datasets.values() if dataset is not old]
    for other in others:
        if other.name.lower() == name.lower() or name in other.roots:
            raise ShardcatError(
                f"The name {name!r} is too like one that {other.name!r} uses. Pass another --name."
            )
    if old is None and not request.paths:
        raise ShardcatError(f"There is no dataset {name!r} to update. Give the path of its shards.")
    if old and (both := request.sidecars.keys() & old.annotations):
        raise ShardcatError(
            f"The dataset {name!r} has an annotation {min(both)!r}. Give the sidecar another name."
        )
    if old and _has_text_already(request, old):
        request = replace(request, text=[])
    if old is None or request.replace:
        roots = {name: Root(name, name, request.root, "")}
        settings = Settings(options=Options(edition=_edition(request, old)), infers_roles=True)
        dataset = Dataset(old.id if old else 0, name, settings, roots, [])
    else:
        dataset = replace(old, roots=dict(old.roots))
    taken = {root for other in others for root in other.roots}
    before = dataset.settings
    if before.paths and request.config not in (None, before.config):
        raise ShardcatError(
            f"The dataset {name!r} was built with --config {before.config or 'unset'}, not "
            f"{request.config}. Pass --replace to take that config's rows, or a new --name."
        )
    # Only roots that hold shards may hold more: a shard's name must not depend on a sidecar's root.
    shard_roots = {name, *(pattern.root for pattern in before.paths)}
    dataset.roots = revisions.follow(dataset.roots, shard_roots, request.paths)
    new = _new_paths(request, dataset, lookup)
    paths = [_pattern(dataset, target, name, shard_roots, taken) for target in new]
    sidecars = {
        part: _pattern(dataset, target, f"{name}.{part}", shard_roots, taken)
        for part, target in request.sidecars.items()
    }
    files = {
        column: _pattern(dataset, target, f"{name}.{column}", shard_roots, taken)
        for column, target in request.files.items()
    }
    # `--tokens a.b` needs the struct `a` in SQL.
    fields_of = (n for n in (request.tokens, request.domain) if n and not dataset.column(n))
    structs = [named.partition(".")[0] for named in fields_of if "." in named]
    dataset.settings = replace(
        before,
        files=before.files | files,
        found_files=[name for name in before.found_files if name not in files],
        pair=request.pair or before.pair,
        classes=old.settings.classes if old else {},
        skip_bad_rows=request.skip_bad_rows or before.skip_bad_rows,
        paths=list(dict.fromkeys([*before.paths, *paths])),
        sidecars=before.sidecars | sidecars,
        sidecars_only=request.sidecars_only or before.sidecars_only,
        format=request.format or before.format,
        config=request.config or before.config,
        has_key_split=bool(request.key_split) or before.has_key_split,
        options=_options(request, before.options, settled=bool(before.paths)),
        tokens=request.tokens or before.tokens,
        domain=request.domain or before.domain,
        payload=before.payload
        | dict.fromkeys([*structs, *request.files], False)
        | dict.fromkeys(request.index, False)
        | dict.fromkeys(request.payload, True),
    )
    if dataset.settings.sidecars_only and not dataset.settings.sidecars:
        raise UsageError("--sidecars-only takes row counts from sidecars. Give a --sidecar.")
    dataset.settings = renaming.renamed(dataset.settings, request.rename)
    _check_files(dataset, before)
    return dataset


def _has_text_already(request: Request, old: Dataset) -> bool:
    """Under edition 2 a TSV is all text, so --text is no reason for its dataset to start over."""
    is_tsv = request.format == old.settings.format == "tsv"
    return is_tsv and _edition(replace(request, text=[]), old) < 3


def _edition(request: Request, old: Dataset | None) -> int:
    """--replace keeps a dataset's rows, unless other options change them anyway."""
    if old is None:
        return EDITION
    before = old.settings.options
    is_same = _options(request, Options(edition=before.edition), settled=False) == before
    return before.edition if is_same else EDITION


def with_found_files(dataset: Dataset, columns: Sequence[str], root: str) -> Settings:
    """The settings as if --files had named these columns, with the folder of this root."""
    before = dataset.settings
    names = (before.rename.get(name, name) for name in columns)
    new = [name for name in names if name not in before.files]
    settings = replace(
        before,
        files=before.files | dict.fromkeys(new, Pattern(root, ".")),
        found_files=[*before.found_files, *new],
        payload=dict.fromkeys(new, False) | before.payload,
    )
    _check_files(replace(dataset, settings=settings), before)
    return settings


def _check_files(dataset: Dataset, before: Settings) -> None:
    settings = dataset.settings
    if settings.files and settings.sidecars_only:
        raise UsageError(
            "--files must open the shards, and --sidecars-only opens none. Choose one."
        )
    for name in settings.files:
        if settings.payload.get(name):
            raise UsageError(f"--files keeps the paths of {name!r} in SQL. Do not --payload it.")
        if (
            settings.stored_name(name) not in map(before.stored_name, before.files)
            and dataset.annotations
        ):
            raise ShardcatError(
                f"--files {name} changes the rows of {dataset.name!r}, which would lose its "
                "annotations. Pass --replace to start over, or a new --name."
            )


def _new_paths(request: Request, dataset: Dataset, lookup: Lookup) -> list[Target]:
    known = [target_of(dataset, pattern, lookup) for pattern in dataset.settings.paths]
    exact, given = set(known), set(request.paths)
    folders = [target.base for target in known if not target.glob and not target.is_file]
    new = [
        target
        for target in request.paths
        if target not in exact and not any(is_inside(target.base, folder) for folder in folders)
    ]
    if new and (matched := {path for target in known if target.glob for path in target.files()}):
        new = [target for target in new if target.glob or target.base not in matched]
    # A glob that the shell expands arrives as the old files, and the new ones beside them.
    present = [target for target in known if target.exists]
    siblings = {os.path.dirname(target.base) for target in present if target.is_file}
    grown = given.issuperset(present) and all(os.path.dirname(t.base) in siblings for t in new)
    if known and new and not request.add and not grown:
        raise ShardcatError(
            f"The dataset {dataset.name!r} was built from {listed(known, 3)}, not from "
            f"{listed(new, 3)}. Pass --add to extend it, --replace to start over, or a new --name."
        )
    return new


def _pattern(
    dataset: Dataset, target: Target, new_root: str, shard_roots: set[str], taken: set[str]
) -> Pattern:
    usable = (root for root in dataset.roots.values() if root.name != dataset.annotation_root)
    root = next(
        (
            root
            for root in usable
            if is_inside(target.base, root.path)
            and (root.name in shard_roots or root.path == target.folder)
        ),
        None,
    )
    if root is None:
        name = free_name(new_root, {*taken, *dataset.roots, dataset.annotation_root})
        root = dataset.roots[name] = Root(name, dataset.name, target.folder, "")
    return Pattern(root.name, urls.relative(target.base, root.path), target.glob)


def _spelled(value: object) -> object:
    """As the command line gives it."""
    if value in (None, []):
        return "unset"
    return ",".join(value) if isinstance(value, list) else value


def _options(request: Request, before: Options, settled: bool) -> Options:
    given, names = request.given(), {option.name for option in fields(Options)}
    options = replace(before, **{name: given[name] for name in names & given.keys()})
    for option in fields(Options) if settled else ():
        was, now = getattr(before, option.name), getattr(options, option.name)
        if was != now:
            raise ShardcatError(
                f"The dataset {request.dataset_name!r} was built with "
                f"--{option.name.replace('_', '-')} {_spelled(was)}, "
                f"not {_spelled(now)}. That changes its rows: pass --replace to start over."
            )
    return options
