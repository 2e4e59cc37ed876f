"""Text and tables for a terminal. Users' text is never markup, and never a control sequence."""

import json
import re
import sys
from collections.abc import Collection, Sequence

import click

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """The text with control characters, apart from those in `keep`, spelled as escapes."""
    return _CONTROL.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def say(text: str = "", aside: bool = False) -> None:
    """Print a line: to stderr if it is an `aside`."""
    click.echo(printable(text), err=aside)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(
    names: Sequence[str], rows: Sequence[Sequence[object]], right: Collection[int] = ()
) -> None:
    """Integers get separators. They, and the columns in `right`, are aligned right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for at, name in enumerate(names):
        numeric = at in right or any(type(row[at]) is int for row in rows)
        table.add_column(
            Text(printable(name)), justify="right" if numeric else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(f"{v:,}" if type(v) is int else printable(str(v))) for v in row))
    # A pipe has no width, so nothing is folded there.
    console = Console(width=None if sys.stdout.isatty() else 1 << 20)
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))
