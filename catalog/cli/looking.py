"""The commands that read the catalog."""

import json
from typing import Any, BinaryIO

import click

from catalog import querying
from catalog.api import Catalog
from catalog.cli import options, results
from catalog.cli.printing import print_table, printable, say
from loaders.errors import UsageError
from loaders.units import plural, show_size


@click.command()
@click.argument("sql", required=False)
@click.option("-f", "--file", type=click.File("rb"), help="Read the SQL from a file; - is stdin.")
@click.option("--format", type=click.Choice(["table", "csv", "json"]), help="[default: table]")
@click.option("--raw", is_flag=True, help="In CSV, do not guard text that looks like a formula.")
@options.with_
@options.ref
@options.output
@options.db
def query(
    catalog: Catalog,
    sql: str | None,
    file: BinaryIO | None,
    format: str | None,
    raw: bool,
    with_: dict[str, str],
    ref: tuple[str, ...],
    output: str | None,
) -> None:
    """Run SQL, and print the result or write it as a manifest.

    \b
    Example:
      catalog query "SELECT source, count(*) FROM samples GROUP BY source"
      catalog query "SELECT sample_id FROM samples WHERE score > 0.5" -o train.manifest
    """
    text = _sql(sql, file)
    if output is None and ref:
        raise UsageError("--ref marks a column of a manifest. Give -o OUT.")
    if output is None:
        with catalog._session(with_) as (connection, datasets), querying.explained(datasets):
            results.print_result(querying.run(connection, text), format or "table", raw)
        return
    if format:
        raise UsageError("-o writes a manifest. To save CSV or JSON, redirect the output with >.")
    report = catalog.manifest(text, output, with_=with_, ref=ref)
    say(f"{output}: {plural(report.rows, 'row')}")


def _sql(sql: str | None, file: BinaryIO | None) -> str:
    if file is None and sql is not None:
        return sql
    if file is None or sql is not None:
        raise UsageError("Give the SQL either as an argument or with -f FILE.")
    try:
        return file.read().decode("utf-8-sig")
    except UnicodeError:
        raise UsageError(f"{file.name} is not UTF-8 text. Save it as UTF-8.") from None


@click.command()
@click.argument("manifest", required=False)
@options.as_json
@options.db
def show(catalog: Catalog, manifest: str | None, as_json: bool) -> None:
    """Describe the catalog's datasets, or a manifest.

    \b
    Example:
      catalog show
      catalog show train.manifest --json
    """
    facts = catalog.show(manifest)
    if as_json:
        click.echo(json.dumps(facts, indent=2))
    elif manifest is None:
        _print_catalog(facts)
    else:
        _print_manifest(facts)


def _print_catalog(facts: dict[str, Any]) -> None:
    rows = []
    for d in facts["datasets"]:
        counts = d["shards"], d["rows"], "" if d["tokens"] is None else d["tokens"]
        rows.append([d["name"], ", ".join(d["formats"]), *counts, show_size(d["bytes"]), d["root"]])
    print_table(["dataset", "format", "shards", "rows", "tokens", "size", "root"], rows)
    for dataset in facts["datasets"]:
        say()
        print_table(
            [f"column of {dataset['name']}", "type", "in SQL as", "from"],
            [
                [c["name"], c["type"], c["sql_name"], c["from"] or "shard"]
                for c in dataset["columns"]
            ],
        )
        if dataset["bad_shards"]:
            say(f"{plural(dataset['bad_shards'], 'bad shard')}: see the view bad_shards.")


def _print_manifest(facts: dict[str, Any]) -> None:
    tokens = "" if facts["tokens"] is None else f", {plural(facts['tokens'], 'token')}"
    rows, shards = plural(facts["rows"], "row"), plural(facts["shards"], "shard")
    say(f"{facts['manifest']}: {rows}{tokens} from {shards}")
    say(f"Columns: {', '.join(facts['columns'])}")
    say(f"Fingerprint: {facts['fingerprint']}")
    say()
    print_table(
        ["dataset", "rows", "root"],
        [[name, count, facts["roots"][name]] for name, count in facts["datasets"].items()],
    )
    say()
    say(f"Made by: {facts['command']}")
    click.echo(printable(facts["sql"], keep="\n"))


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.option("--read-only", is_flag=True, help="Let other readers use the catalog meanwhile.")
@options.db
def shell(catalog: Catalog, arguments: tuple[str, ...], read_only: bool) -> None:
    """Open the DuckDB shell on the catalog. ARGUMENTS go to the shell.

    \b
    Example:
      catalog shell
      catalog shell -- -c "CREATE TABLE notes (sample_id BIGINT, note TEXT)"
    """
    raise SystemExit(catalog.shell(*arguments, read_only=read_only))
