"""Tags, which are stored by `sample_key` so that they outlast a rebuild."""

from dataclasses import dataclass

from catalog.db import records, views
from catalog.db.connection import Connection, scalar, transaction
from catalog.db.sqltext import literal, script
from catalog.view.address import Address, id_of
from catalog.view.scope import ALL, Selection, opened
from catalog.view.session import Message, Messages, Session
from loaders.errors import ShardcatError, UsageError

_MOST_LETTERS = 100


@dataclass(frozen=True)
class Tagging(Address):
    tag: str = ""
    is_on: bool | None = None
    """None turns it over, for a key that is pressed before the row has loaded."""


def set_tag(session: Session, ask: Tagging) -> Messages:
    if not (0 < len(tag := ask.tag.strip()) <= _MOST_LETTERS and tag.isprintable()):
        raise UsageError(f"A tag is one line of 1 to {_MOST_LETTERS} characters.")
    # This also refuses a catalog that has gone, where a transaction would make a new one.
    with opened(session, Selection(ALL if ask.id else "")) as scope:
        sample_id = int(ask.id) if ask.id else id_of(scope, ask)
    with transaction(session.db) as connection:
        if not views.is_current(connection):  # One of an earlier release has no keys yet.
            datasets = records.load_datasets(connection, session.db)
            views.write_samples_view(connection, datasets.values())
        sql = f"SELECT min(sample_key) FROM samples WHERE sample_id = {sample_id}"
        if (key := scalar(connection, sql)) is None:
            raise ShardcatError("The catalog no longer has this row. Reload the page.")
        sql = "DELETE FROM _index.tags WHERE sample_key = ? AND tag = ?"
        was_on = scalar(connection, sql, key, tag)
        if not was_on if ask.is_on is None else ask.is_on:
            connection.execute("INSERT INTO _index.tags VALUES (?, ?)", [key, tag])
        own = dict(connection.sql(script("view/tags_of", ids=sample_id)).fetchall())
        counts = tag_counts(connection)
    yield {"id": str(sample_id), "own": own.get(sample_id, []), "tags": counts}


def tag_counts(connection: Connection) -> list[Message]:
    """In the order of their first use, each with the conditions for and against its rows."""

    def condition(test: str, tag: str) -> str:
        return f"sample_key {test} (SELECT sample_key FROM sample_tags WHERE tag = {literal(tag)})"

    return [
        {
            "label": tag,
            "rows": rows,
            "only": condition("IN", tag),
            "without": condition("NOT IN", tag),
        }
        for tag, rows in connection.sql(script("view/tag_counts")).fetchall()
    ]
