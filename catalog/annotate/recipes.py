"""From the options of `annotate` to what is computed, from which columns, under which names."""

import importlib
import os
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any

import pyarrow as pa

from catalog.annotate import annotators
from loaders import storage
from loaders.errors import ShardcatError, UsageError, reason
from loaders.formats.compression import split_name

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
        make = partial(_load_function, function, os.getcwd())
        return Recipe(name or function.rpartition(":")[2], f"function {function}", make, None, name)
    return _callable_recipe(function, name)


def _callable_recipe(function: Callable[..., Any], name: str | None) -> Recipe:
    if not callable(function):
        raise UsageError(f"function is {function!r}. Give a function, a class or MODULE:NAME.")
    named: Any = function.func if isinstance(function, partial) else function
    named = named if hasattr(named, "__qualname__") else type(named)
    label = named.__qualname__
    if named.__name__ == "<lambda>":
        label += f"@{_code_digest(named.__code__)}"
    text = f"function {named.__module__}:{label}"
    if isinstance(function, partial):
        # Other values have no spelling that lasts from run to run.
        given = (*enumerate(function.args), *sorted(function.keywords.items()))
        plain = (f"{k}={v!r}" for k, v in given if isinstance(v, str | int | float | None))
        text += f"({', '.join(plain)})"
    return Recipe(name or label, text, partial(_instance, function), None, name)


def _code_digest(code: CodeType) -> str:
    """What tells one lambda from another, in any process."""

    def spelled(constant: object) -> object:
        if isinstance(constant, CodeType):
            return _code_digest(constant)
        return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant

    constants = list(map(spelled, code.co_consts))
    return storage.digest(code.co_code, code.co_names, constants)[:12]


def _join_recipe(path: str, on: str, name: str | None) -> Recipe:
    if not os.path.isfile(path):
        raise ShardcatError(f"There is no file {path} to join. Check the path.")
    column, _, key = on.partition("=")
    make = partial(annotators.Join, path, column, key or column)
    text = f"join on {on} with {storage.stamp(path).hash}"
    return Recipe(name or split_name(path)[0], text, make, [column], name, in_process=True)


def _instance(function: Any) -> BatchFunction:
    made: BatchFunction = function() if isinstance(function, type) else function
    return made


def _load_function(spelled: str, folder: str) -> BatchFunction:
    source, _, name = spelled.rpartition(":")
    path = os.path.join(folder, source)
    # As when Python runs a file, the modules beside it can be imported.
    for place in (folder, os.path.dirname(path)):
        if place not in sys.path:
            sys.path.append(place)
    try:
        if source.endswith(".py"):
            found = runpy.run_path(path, run_name=split_name(source)[0])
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
