"""Write the reference's two generated pages: `python -m docs.reference.generate`.

cli.md comes from each command's `--help`, and python.md from signatures and docstrings.
"""

import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import click

from catalog.cli import commands

FOLDER = Path(__file__).parent
WORKLOADS = ("preference", "protein", "retrieval", "tiles", "web")
MODULES = ("catalog", "loaders", "loaders.trainer", *(f"catalog.workloads.{w}" for w in WORKLOADS))
WIDTH = 100

_NOTICE = "<!-- Written by `python -m docs.reference.generate`. Edit the source, not this page. -->"
_NOT_FOR_USERS = {"batch_sampler", "blames_machine"}
"""Members without an underscore that only a framework, or Shardcat itself, is meant to use."""


def command_line() -> str:
    """The text of cli.md."""
    blocks = ["# Command line", _NOTICE, "Each section is what `--help` prints."]
    root = click.Context(
        commands, None, "catalog", terminal_width=WIDTH, **commands.context_settings
    )
    blocks.append(_indented(root.get_help()))
    for name, command in commands.commands.items():
        help_text = click.Context(command, root, name).get_help()
        blocks += [f"## catalog {name}", _indented(help_text)]
    return "\n\n".join(blocks) + "\n"


def python_api() -> str:
    """The text of python.md."""
    blocks = ["# Python API", _NOTICE]
    for module in map(import_module, MODULES):
        blocks += [f"## {module.__name__}", _prose(module.__doc__)]
        for name in module.__all__:
            blocks += [f"### {module.__name__}.{name}", *_describe(name, getattr(module, name))]
    return "\n\n".join(filter(None, blocks)) + "\n"


PAGES: dict[str, Callable[[], str]] = {"cli.md": command_line, "python.md": python_api}


def _describe(name: str, value: Any) -> Iterator[str]:
    if inspect.isfunction(value):
        yield _signature(name, value)
        yield _prose(value.__doc__)
    elif inspect.isclass(value):
        if inspect.isfunction(value.__init__):
            yield _signature(name, value.__init__)
        yield _prose(value.__doc__)
        yield "\n".join(_attributes(value))
        yield from _methods(value)
    elif callable(value):
        yield _prose(type(value).__doc__)
    else:
        yield _indented(repr(sorted(value) if isinstance(value, set | frozenset) else value))


def _attributes(class_: type) -> Iterator[str]:
    """A list item for each attribute that has a docstring under it. Only the source has those."""
    definition = ast.parse(inspect.getsource(class_)).body[0]
    assert isinstance(definition, ast.ClassDef)
    for pair in pairwise(definition.body):
        match pair:
            case (
                ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)),
                ast.Expr(ast.Constant(str(text))),
            ) if not name.startswith("_"):
                yield f"- `{name}`: {' '.join(text.split())}"


def _methods(class_: type) -> Iterator[str]:
    """The methods that users call. Those of a dataclass, and overrides, are for the library."""
    if dataclasses.is_dataclass(class_):
        return
    for name in vars(class_):
        is_override = any(hasattr(base, name) for base in class_.__bases__)
        if name.startswith("_") or is_override or name in _NOT_FOR_USERS:
            continue
        if isinstance(member := getattr(class_, name), property):
            yield from (f"#### {class_.__name__}.{name}", _prose(member.__doc__))
        elif inspect.isfunction(member):
            yield f"#### {class_.__name__}.{name}"
            yield from _describe(name, member)


def _signature(name: str, function: Callable[..., Any]) -> str:
    """Names and defaults. Annotations are left out: their text varies with Python's version."""
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    call = f"{name}{inspect.Signature(parameters)}"
    return _indented(textwrap.fill(call, WIDTH, subsequent_indent="    ", break_on_hyphens=False))


def _prose(docstring: str | None) -> str:
    """A docstring as Markdown. The entries of a section such as `Args:` become a list."""

    def as_list(section: re.Match[str]) -> str:
        entries = re.sub(r"^    (\S[^:\n]*):", r"- `\1`:", section[2], flags=re.MULTILINE)
        return f"{section[1]}:\n\n" + re.sub(r"^ +", "  ", entries, flags=re.MULTILINE)

    sections = r"^(Args|Attributes|Raises):\n((?:    .*\n?)+)"
    return re.sub(sections, as_list, inspect.cleandoc(docstring or ""), flags=re.MULTILINE)


def _indented(code: str) -> str:
    return textwrap.indent(code, "    ")


if __name__ == "__main__":
    for page, make in PAGES.items():
        (FOLDER / page).write_text(make(), encoding="utf-8")
