"""`catalog dedup`."""

from typing import Any

import click

from catalog.api import Catalog
from catalog.cli import options
from catalog.cli.terminal import print_table, say


@click.command()
@click.argument("datasets", nargs=-1, required=True, metavar="DATASET...")
@click.option("--on", metavar="COL", required=True, help="A column of text or of embeddings.")
@click.option(
    "--threshold",
    type=float,
    metavar="T",
    help="The least similarity: Jaccard for text, or cosine.  [default for text: 0.8]",
)
@click.option("--as", "as_", metavar="NAME", help="The columns' prefix.  [default: dup]")
@options.workers
@options.ray
@options.db
def dedup(catalog: Catalog, datasets: tuple[str, ...], **settings: Any) -> None:
    """Group near-duplicates, within and across datasets, as dup_group and dup_size.

    \b
    Example:
      catalog dedup web books --on text
      catalog dedup pictures --on embedding --threshold 0.95
    """
    report = catalog.dedup(*datasets, **settings)
    rows = [
        [d.name, *_amounts(d.rows, d.duplicate_rows), *_amounts(d.tokens, d.duplicate_tokens)]
        for d in report.datasets
    ]
    names = ["dataset", "rows", "duplicates", "share", "tokens", "in duplicates", "share"]
    shown = 7 if any(d.tokens for d in report.datasets) else 4
    print_table(names[:shown], [row[:shown] for row in rows], right=(3, 6))
    for pair in report.examples:
        say()
        for row in pair:
            say(f"{row.dataset}/{row.shard} row {row.row}{row.text and ': '}{row.text}")
    say()
    say(f"To keep one row of each group, select WHERE {report.columns[0]} = draw_key.")


def _amounts(whole: int | None, part: int | None) -> list[object]:
    return [whole, part, f"{(part or 0) / whole:.1%}"] if whole else ["", "", ""]
