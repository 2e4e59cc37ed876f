"""`catalog demo`: the main job on a made-up corpus, with each command shown."""

import contextlib
import os
import runpy
import shlex
import shutil
from importlib.resources import files
from pathlib import Path

import click

from loaders.errors import ShardcatError, reason

_MARK = ".shardcat-demo"
_STEPS = (
    (
        "Index the shards where they lie. Nothing is copied or converted.",
        "build pictures",
        "build articles --sidecar quality=quality",
    ),
    (
        "Every row is now in the view `samples`.",
        'query "SELECT dataset, domain, count(*) AS rows, sum(tokens) AS tokens, '
        'round(avg(quality), 2) AS quality FROM samples GROUP BY ALL ORDER BY ALL"',
    ),
    (
        "A query makes a manifest: here, the shapes that are large enough to make out.",
        'query "SELECT sample_id FROM by_dataset.pictures WHERE size >= 10" -o train.manifest',
    ),
)


@click.command()
@click.argument("folder", default="shardcat-demo", metavar="[DIR]", type=Path)
@click.option("--db", metavar="PATH", help="The catalog file.  [default: DIR/catalog.duckdb]")
@click.pass_context
def demo(context: click.Context, folder: Path, db: str | None) -> None:
    """Make a small corpus in DIR, index it, select from it and train on it.

    It prints each command before it runs it. DIR is shardcat-demo by default, and must be new,
    empty, or from an earlier demo. $CATALOG_DB is ignored.

    \b
    Example:
      catalog demo shardcat-demo
    """
    _prepare(folder)
    # The user's own $CATALOG_DB is no place for demo data.
    chosen = os.path.abspath(db) if db else "catalog.duckdb" if "CATALOG_DB" in os.environ else None
    where = f" --db {shlex.quote(chosen)}" if chosen else ""
    group = context.find_root().command
    _show("Pictures in tars, articles in Parquet, and scores in .npy files beside them.")
    _echo(f"cd {shlex.quote(str(folder))}")
    with contextlib.chdir(folder):
        for explanation, *lines in _STEPS:
            click.echo()
            _show(explanation)
            for line in lines:
                _echo(f"catalog {line}{where}")
                group.main(shlex.split(line + where), standalone_mode=False)
        click.echo()
        _show("Training needs only the manifest and the shards. train.py shows how.")
        _echo("python train.py")
        runpy.run_path("train.py", run_name="__main__")
        click.echo()
        _show("To look at the rows in a browser, with the `view` extra:")
        _echo(f"catalog view train.manifest{where}")


def _prepare(folder: Path) -> None:
    from catalog.demo.corpus import write_corpus

    try:
        if folder.exists() and not (folder / _MARK).exists() and any(folder.iterdir()):
            raise ShardcatError(f"{folder} is not empty. Give the demo a new folder.")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _MARK).touch()
        write_corpus(folder)
        shutil.copyfile(str(files("catalog.demo") / "train.py"), folder / "train.py")
    except OSError as error:
        raise ShardcatError(f"Cannot write to {folder}: {reason(error)}. Give another.") from error


def _show(explanation: str) -> None:
    click.secho(f"# {explanation}", dim=True)


def _echo(command: str) -> None:
    click.secho(f"$ {command}", bold=True)
