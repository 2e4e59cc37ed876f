"""`catalog view`."""

from dataclasses import replace

import click

from catalog.api import Catalog
from catalog.cli import options
from catalog.cli.terminal import say
from loaders.errors import ShardcatError, UsageError
from loaders.media.codec import library
from loaders.storage import paths


@click.command()
@click.argument("manifest", required=False)
@click.option(
    "--state",
    metavar="FILE",
    help="The saved state of a run on MANIFEST, as for `trace`. It adds the run's steps.",
)
@click.option(
    "--tokenizer",
    metavar="NAME",
    help="A Hugging Face model or a tokenizer.json, for token ids that `annotate` did not make.",
)
@click.option(
    "--port",
    default=0,
    type=click.IntRange(0, 65535),
    metavar="N",
    help="The port to listen on.  [default: a free one]",
)
@click.option("--no-browser", is_flag=True, help="Only print the address.")
@click.option(
    "--time-limit",
    default=60,
    show_default=True,
    type=click.IntRange(1, 86_400),
    metavar="SECONDS",
    help="How long a query from the page may run without an answer.",
)
@options.db
def view(
    catalog: Catalog,
    manifest: str | None,
    state: str | None,
    tokenizer: str | None,
    port: int,
    no_browser: bool,
    time_limit: int,
) -> None:
    """Look at any row, selection or training step in a browser.

    The page filters, searches, sorts and tags the rows of the catalog or of MANIFEST, and saves a
    selection as a manifest in the working folder. It needs the `view` extra, and runs until Ctrl-C.

    It listens on 127.0.0.1 only. Anyone who can reach that and has the printed address can read
    the data. From another machine, use `ssh -L N:127.0.0.1:N` with --port N.

    \b
    Examples:
      catalog view
      catalog view train.manifest --state loader.json
    """
    if state and not manifest:
        raise UsageError("--state is of a run on a manifest. Give that too.")
    for name in "starlette", "uvicorn":
        library(name, "view", "`catalog view`")
    from catalog.view.server import serve
    from catalog.view.session import Session

    manifest, state = (path and paths.absolute(path) for path in (manifest, state))
    db = replace(catalog._db, sealed=True)
    session = Session(db, manifest, state, tokenizer and _tokenizer_file(tokenizer), time_limit)
    serve(session, port, not no_browser, say)


def _tokenizer_file(name: str) -> str:
    from catalog.annotate.annotators._tokenizers import fetch, load_json
    from catalog.cards.tokens import tokenizer_file

    if tokenizer_file(name) is None:
        fetch(name)
    if (file := tokenizer_file(name)) is None:
        raise ShardcatError(f"--tokenizer {name!r} has no tokenizer.json. Check its name or path.")
    load_json(file)
    return paths.absolute(file)
