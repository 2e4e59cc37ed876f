"""The commands that look after files."""

from typing import Any

import click

from catalog.api import Catalog
from catalog.cli import options
from catalog.cli.printing import print_json, say
from loaders.errors import ShardcatError
from loaders.units import plural, show_size


@click.command()
@click.argument("manifest", required=False)
@click.option("--deep", is_flag=True, help="Also read every row, and decode every image.")
@options.workers
@options.ray
@options.db
def verify(catalog: Catalog, manifest: str | None, deep: bool, **where: Any) -> None:
    """Check that the files of the catalog, or of a manifest, are the ones indexed.

    \b
    Example:
      catalog verify train.manifest --deep
    """
    report = catalog.verify(manifest, deep=deep, **where)
    for problem in report.problems:
        say(problem)
    checked = plural(report.shards, "shard") + (
        f" and {plural(report.rows, 'row')}" if deep else ""
    )
    if not report.ok:
        raise ShardcatError(f"Found {plural(len(report.problems), 'problem')} in {checked}.")
    say(f"Checked {checked}: no problems.")


@click.command()
@click.argument("action", type=click.Choice(["warm", "status", "clear"]))
@click.argument("manifest", required=False)
@click.option("--columns", metavar="A,B,C", help="Warm only these columns.")
@options.as_json
@options.db
def cache(
    catalog: Catalog, action: str, manifest: str | None, columns: str | None, as_json: bool
) -> None:
    """Fill, measure or empty this machine's cache of Parquet and compressed shards.

    \b
    Example:
      catalog cache warm train.manifest
      catalog cache status
    """
    facts = catalog.cache(action, manifest, columns=columns.split(",") if columns else None)
    if as_json:
        print_json(facts)
    else:
        used, limit = show_size(facts["bytes"]), show_size(facts["limit"])
        say(f"{facts['folder']}: {used} of {limit} in {plural(facts['entries'], 'file')}")
