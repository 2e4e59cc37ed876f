"""From the options of `annotate` to what is computed, from which columns, under which names."""

import importlib
import os
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from catalog.annotate import annotators
from loaders import formats, storage
from loaders.errors import ShardcatError, UsageError, reason

BatchFunction = Callable[[pa.RecordBatch], Any]


@dataclass(frozen=True)
class Recipe:
    part: str
    """The annotation's name. A rerun under this name with the same `text` does what is missing."""
    text: str
    make: Callable[[], BatchFunction]
    inputs: list[str] | None
    prefix: str | None
    """The name of a single result, and the prefix of several."""
    in_process: bool = False


def choose_recipe(
    count_tokens: str | None,
    tokenizer: str | None,
    hash: str | None,
    image_info: str | None,
    function: str | Callable[..., Any] | None,
    join: str | os.PathLike[str] | None,
    on: str | None,
    name: str | None,
) -> Recipe:
    if sum(option is not None for option in (count_tokens, hash, image_info, function, join)) != 1:
        raise UsageError("Give one of --count-tokens, --hash, --image-info, --function and --join.")
    if (count_tokens is None) != (tokenizer is None):
        raise UsageError("--count-tokens and --tokenizer go together. Give both.")
    if (join is None) != (on is None):
        raise UsageError("--join and --on go together. Give both.")
    if name is not None and not (name.strip() and name.isprintable()):
        raise UsageError(f"{name!r} cannot be a name. Use visible characters.")
    make: Callable[[], BatchFunction]
    if count_tokens is not None and tokenizer is not None:
        make, name = partial(annotators.CountTokens, count_tokens, tokenizer), name or "tokens"
        return Recipe(name, f"tokens of {count_tokens} by {tokenizer}", make, [count_tokens], name)
    if hash is not None:
        name = name or f"{hash}_hash"
        return Recipe(name, f"sha256 of {hash}", partial(annotators.Hash, hash), [hash], name)
    if image_info is not None:
        make, prefix = partial(annotators.ImageInfo, image_info), name or image_info
        return Recipe(f"{prefix}_info", f"image info of {image_info}", make, [image_info], prefix)
    if join is not None and on is not None:
        return _join_recipe(os.path.abspath(join), on, name)
    assert function is not None
    if isinstance(function, str):
        if not all(function.rpartition(":")[::2]):
            raise UsageError(
                f"--function is {function!r}. Give MODULE:NAME, as in score.py:quality."
            )
        label, make = function, partial(_load_function, function, os.getcwd())
    else:
        named: Any = getattr(function, "func", function)
        named = named if hasattr(named, "__qualname__") else type(named)
        label, make = f"{named.__module__}:{named.__qualname__}", partial(_instance, function)
        if named.__name__ == "<lambda>":
            label += f"@{storage.digest(named.__code__.co_code, named.__code__.co_consts)}"
    return Recipe(name or label.rpartition(":")[2], f"function {label}", make, None, name)


def _join_recipe(path: str, on: str, name: str | None) -> Recipe:
    if not os.path.isfile(path):
        raise ShardcatError(f"There is no file {path} to join. Check the path.")
    column, _, key = on.partition("=")
    make = partial(annotators.Join, path, column, key or column)
    text = f"join on {on} with {storage.stamp(path).hash}"
    return Recipe(name or formats.split_name(path)[0], text, make, [column], name, in_process=True)


def _instance(function: Any) -> BatchFunction:
    made: BatchFunction = function() if isinstance(function, type) else function
    return made


def _load_function(spelled: str, folder: str) -> BatchFunction:
    source, _, name = spelled.rpartition(":")
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        if source.endswith(".py"):
            found = runpy.run_path(
                os.path.join(folder, source), run_name=formats.split_name(source)[0]
            )
        else:
            importlib.invalidate_caches()
            found = vars(importlib.import_module(source))
    except (ImportError, OSError, SyntaxError) as error:
        raise ShardcatError(
            f"Cannot import {source}: {reason(error)}. Check --function."
        ) from error
    if not callable(found.get(name)):
        raise ShardcatError(f"{source} has no function or class {name!r}. Check --function.")
    return _instance(found[name])
