"""Token ids as text, with those that are trained on marked."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pyarrow.compute as pc

from catalog.annotate.annotators._tokenizers import load_json, plain_file
from catalog.annotate.sources.model_files import file_digest, folder_of
from catalog.cards.style import Runs
from catalog.db.locks import CatalogFile
from catalog.db.records import Dataset
from loaders.arrays.columns import IGNORED, Array
from loaders.errors import ShardcatError
from loaders.manifest.file import Manifest

Tokenizers: TypeAlias = Mapping[tuple[str, str], str]
"""The tokenizer.json of a dataset's column of ids."""

_FILE = "tokenizer.json"
_NAME = re.compile(r"(.*_)?(input_ids|token_ids|tokens)")
_CONTEXT = 4  # Enough tokens for one character.
_REPEATED = re.compile(r"(<[^<>\s]{1,40}>)\1{7,}")


@dataclass
class Tokens:
    name: str
    count: int
    trained: int | None
    """None if there are no labels."""
    runs: Runs
    problem: str = ""
    """Why the runs have ids, and no text."""


def are_ids(name: str, value: Any) -> bool:
    is_vector = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu"
    return is_vector and _NAME.fullmatch(name) is not None


def tokenizer_file(tokenizer: str) -> str | None:
    """Of a path, or of a model that is on this machine."""
    folder = None if os.path.isfile(tokenizer) else folder_of(tokenizer)
    return plain_file(str(folder / _FILE) if folder else tokenizer)


def tokenizers_of(manifest: Manifest, datasets: dict[str, Dataset], db: CatalogFile) -> Tokenizers:
    """Those that `annotate` used. One that has changed since would give other words."""
    found = {}
    for info in (each for each in manifest.header.datasets if each.name in datasets):
        settings = datasets[info.name].settings
        for column in (c for c in info.columns if _NAME.fullmatch(c.name)):
            call, made = settings.annotations.get(column.part, {}), settings.made.get(column.part)
            if not (name := call.get("tokenizer")):
                continue
            beside = db.path.parent / call.get("folder", "") / name
            if not (file := tokenizer_file(str(beside) if beside.exists() else name)):
                continue
            with suppress(ShardcatError):
                if made is None or _made_by(manifest, made.folder, made.digests.get(_FILE), file):
                    found[info.name, column.name] = file
    return found


def _made_by(manifest: Manifest, folder: str, digest: str | None, file: str) -> bool:
    """Whether the manifest reads this version of an annotation, and this file made that."""
    is_read = pc.any(pc.starts_with(manifest.files["path"], folder)).as_py()
    return is_read and digest in (None, file_digest(file))


def tokens_of(name: str, ids: Array, labels: Any, file: str | None, most: int) -> Tokens:
    """The first `most` are spelled out."""
    has_labels = isinstance(labels, np.ndarray) and labels.shape == ids.shape
    is_trained = labels != IGNORED if has_labels else np.zeros(len(ids), bool)
    tokens = Tokens(name, len(ids), int(is_trained.sum()) if has_labels else None, [])
    shown, marks = ids[:most].tolist(), is_trained[:most]
    try:
        tokenizer = _loaded(file, shown)
    except ShardcatError as error:
        tokenizer, tokens.problem = None, str(error)
    edges = [0, *(np.flatnonzero(np.diff(marks)) + 1).tolist(), len(shown)]
    for start, end in pairwise(edges if shown else ()):
        text = "".join(f"{each} " for each in shown[start:end])
        if tokenizer:
            text = _REPEATED.sub(_counted, _decoded(tokenizer, shown, start, end))
        tokens.runs.append((text, "trained" * bool(marks[start])))
    tokens.runs += [("…", "")] * (len(ids) > most)
    return tokens


def _loaded(file: str | None, ids: list[int]) -> Any:
    if file is None:
        raise ShardcatError("To read these as text, give `catalog view` their --tokenizer.")
    tokenizer = _load(file)
    # `decode` would pass over them in silence.
    if strays := [n for n in set(ids) if not 0 <= n < 2**32 or tokenizer.id_to_token(n) is None]:
        raise ShardcatError(f"{file} has no token {strays[0]}, so it did not make these ids.")
    return tokenizer


_load = cache(load_json)


def _decoded(tokenizer: Any, ids: list[int], start: int, end: int) -> str:
    """With the tokens before it, which decide a first space and may hold part of a character."""
    first = max(start - _CONTEXT, 0)
    before, both = (
        tokenizer.decode(ids[first:at], skip_special_tokens=False) for at in (start, end)
    )
    text: str = both[len(before.rstrip("\ufffd")) :]
    return text if end == len(ids) else text.rstrip("\ufffd")


def _counted(repeats: re.Match[str]) -> str:
    return f"{repeats[1]} (x{len(repeats[0]) // len(repeats[1]):,}) "
