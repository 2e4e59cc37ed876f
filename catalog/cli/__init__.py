"""The `catalog` command. Each command parses, makes one library call and prints."""

import gc
import logging
import os
import sys
from typing import Any

import click

from catalog.cli import table
from catalog.cli.terminal import printable
from catalog.jobs.imports import without_pandas
from loaders.errors import ShardcatError, UsageError

_RUN_USERS_CODE = ("annotate", "dedup", "demo")
"""It may need pandas. `dedup` repeats the annotations that read its groups."""


class _Commands(click.Group):
    """The one place where errors become messages and exit statuses."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ShardcatError as error:
            click.echo("Error: " + printable(str(error), keep="\n"), err=True)
            raise SystemExit(2 if isinstance(error, UsageError) else 1) from None
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise SystemExit(0) from None

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        click.Group.format_commands(_Commands(commands=table.outline()), ctx, formatter)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"Warning: {printable(record.getMessage())}", file=sys.stderr)


@click.group(
    "catalog",
    cls=_Commands,
    commands=table.Commands(),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="shardcat")
def commands() -> None:
    """Index training shards where they lie, and choose their rows with SQL.

    \b
    Example:
      catalog build shards/ --name web
      catalog query "SELECT sample_id FROM samples WHERE score > 0.5" -o train.manifest
    """
    logging.getLogger("shardcat").handlers = [_Warnings()]


def main() -> None:
    sys.argv[0] = "catalog"  # Manifests record the command, whichever launcher ran it.
    name = "".join(sys.argv[1:2])
    if name not in _RUN_USERS_CODE:
        without_pandas()
    # What is imported stays to the end. Looking it over for garbage slows the start and the exit.
    gc.disable()
    commands.commands.get(name)
    gc.freeze()
    gc.enable()
    commands(prog_name="catalog")
