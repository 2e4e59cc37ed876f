"""The commands by name. Each is imported when it is asked for, so none waits for another's code."""

from collections.abc import Iterator, Mapping
from importlib import import_module

import click

SUMMARIES = {
    "demo": ("demo", "Make a small corpus in DIR, index it, select from it and train on it."),
    "build": ("build", "Index files, folders or globs as a dataset, where they lie."),
    "annotate": (
        "annotate",
        "Add computed columns to datasets, such as token counts, hashes or scores.",
    ),
    "dedup": ("annotate", "Group near-duplicates, within and across datasets."),
    "query": ("query", "Run SQL, and print the result or write it as a manifest or a table."),
    "select": ("select", "Choose the best rows of each domain, or a random share, up to a budget."),
    "mix": ("select", "Interleave manifests by weight, evenly from start to end."),
    "remaining": ("select", "Write the rows that a run's saved epoch has yet to give."),
    "export": ("export", "Write a manifest's rows as files for other tools."),
    "show": ("show", "Describe the catalog's datasets and their columns, or a manifest."),
    "view": ("view", "Look at any row, selection or training step in a browser."),
    "report": (
        "inspect",
        "Write one HTML page on the catalog, or on a manifest beside its corpus.",
    ),
    "diff": ("inspect", "Count the rows that manifest B adds to A, removes and shares."),
    "trace": ("inspect", "Find the samples of a training step, or the steps of a sample."),
    "verify": (
        "inspect",
        "Check that the files of the catalog, or of a manifest, are the ones indexed.",
    ),
    "expect": ("expect", "Stop a recipe whose input or result is not what it was."),
    "cache": (
        "inspect",
        "Fill, measure or empty this machine's cache of Parquet and compressed shards.",
    ),
    "shell": ("query", "Open the stock DuckDB shell on the catalog."),
    "drop": ("build", "Forget a dataset, or one of its annotations."),
}
"""Each command's module and the first line of its help, in the order of `catalog --help`."""


class Commands(Mapping[str, click.Command]):
    def __getitem__(self, name: str) -> click.Command:
        module, _ = SUMMARIES[name]
        command: click.Command = getattr(import_module(f"catalog.cli.{module}"), name)
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(SUMMARIES)

    def __len__(self) -> int:
        return len(SUMMARIES)


def outline() -> list[click.Command]:
    """Stand-ins with just the names and summaries, which is all that a list of commands needs."""
    return [click.Command(name, help=summary) for name, (_, summary) in SUMMARIES.items()]
