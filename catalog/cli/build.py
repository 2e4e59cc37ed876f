"""The commands that change the catalog."""

from typing import Any

import click

from catalog.annotate.annotators import FLAGS
from catalog.api import Catalog
from catalog.cli import options
from catalog.cli.terminal import say
from loaders import formats
from loaders.units import plural


@click.command()
@click.argument("paths", nargs=-1, metavar="PATH...")
@click.option("--name", help="The dataset's name.  [default: the folder's name]")
@click.option("--format", type=click.Choice(formats.NAMES), help="[default: told from each file]")
@click.option("--add", is_flag=True, help="Extend the dataset with these paths.")
@click.option("--replace", is_flag=True, help="Make these paths and options the dataset's own.")
@click.option("--prune", is_flag=True, help="Forget shards that are no longer on disk.")
@options.named_paths(
    "--sidecar", "sidecar", "NAME=DIR_OR_GLOB", "A column from files aligned with the shards."
)
@click.option("--sidecars-only", is_flag=True, help="Count rows by the sidecars; open no shard.")
@click.option("--tokens", metavar="COL", help="The column of token counts or token lists.")
@click.option("--domain", metavar="COL", help="The column to show as `domain`.")
@click.option("--index", metavar="COL", multiple=True, help="Copy this column into the catalog.")
@click.option("--payload", metavar="COL", multiple=True, help="Leave this column in the shards.")
@click.option(
    "--columns",
    metavar="A,B,C",
    default=(),
    type=click.UNPROCESSED,
    help="Names for the cells of a header-less TSV or CSV, a .pt tuple's items, or a bare array.",
)
@click.option("--base64", metavar="COL", multiple=True, help="Decode this TSV column to bytes.")
@click.option("--window", metavar="N", help="Cut flat token files into rows of N.")
@click.option("--dtype", metavar="T", help="The values in raw .bin files, such as uint16.")
@click.option(
    "--key-split",
    type=click.Choice(["first", "last"]),
    help="The dot that ends a tar member's key.  [default: first]",
)
@click.option("--encoding", metavar="NAME", help="Of text files, such as cp1252.  [default: UTF-8]")
@click.option(
    "--records",
    metavar="KEY",
    help="Take a JSON file's rows from this key; '.' for all its values.",
)
@options.named_paths(
    "--files", "files", "COL=DIR", "This column holds paths under DIR. Rows get the files' content."
)
@click.option("--skip-bad-rows", is_flag=True, help="List bad rows in `bad_rows`, and go on.")
@click.option("--skip-bad", is_flag=True, help="List bad shards in `bad_shards`, and go on.")
@options.workers
@options.ray
@options.db
def build(catalog: Catalog, paths: tuple[str, ...], **settings: Any) -> None:
    """Index files, folders or globs as a dataset.

    Building a name again scans only what is new, with the options that it was built with.

    \b
    Example:
      catalog build corpus/documents --name web --sidecar tokens=corpus/tokens
    """
    report = catalog.build(*paths, **settings)
    tokens = "" if report.tokens is None else f", {plural(report.tokens, 'token')}"
    counts = {"scanned": report.scanned, "removed": report.removed, "skipped": len(report.bad)}
    done = ", ".join(f"{count:,} {verb}" for verb, count in counts.items() if count)
    say(
        f"{report.dataset}: {plural(report.rows, 'row')}{tokens} in "
        f"{plural(report.shards, 'shard')} ({done or 'nothing new'})"
    )
    for heading, text in report.understood:
        say(f"  {heading + ':':<12}{text}", aside=True)


def _annotator_flags(command: options.Command) -> options.Command:
    for flag in reversed(FLAGS.values()):
        how: dict[str, Any] = {"metavar": flag.metavar, "type": flag.type}
        option = click.option(
            str(flag), help=flag.help, **({"is_flag": True} if flag.type is bool else how)
        )
        command = option(command)
    return command


@click.command()
@click.argument("datasets", nargs=-1, required=True, metavar="DATASET...")
@_annotator_flags
@click.option(
    "--as", "as_", metavar="NAME", help="The new column's name, or the prefix of several."
)
@click.option("--where", metavar="SQL", help="Only for the rows that meet this condition.")
@click.option("--batch-size", metavar="N", default=256, show_default=True, help="Rows per call.")
@click.option("--redo", is_flag=True, help="Compute all shards again, as after changing the code.")
@options.workers
@options.ray
@click.option("--gpus", default=0.0, metavar="N", help="With --ray: GPUs for each task.")
@options.db
def annotate(catalog: Catalog, datasets: tuple[str, ...], **settings: Any) -> None:
    """Add computed columns to each dataset. A rerun does only what is missing.

    With no option, it brings all their annotations up to date.

    \b
    Example:
      catalog annotate web --count-tokens text --tokenizer openai-community/gpt2
      catalog annotate web --function scorers.py:Quality --workers 1
    """
    for dataset in datasets:
        report = catalog.annotate(dataset, **settings)
        say(
            f"{report.dataset}: {', '.join(report.columns)} "
            f"({plural(report.annotated, 'shard')} annotated, {report.already:,} done before)"
        )


@click.command()
@click.argument("dataset")
@options.db
def drop(catalog: Catalog, dataset: str) -> None:
    """Forget a dataset. No shard is deleted, and its manifests still load.

    \b
    Example:
      catalog drop web
    """
    catalog.drop(dataset)
    say(f"{dataset}: dropped")
