"""Tags, which are stored by `sample_key` so that they outlast a rebuild."""

from dataclasses import dataclass

from catalog.db import records, views
from catalog.db.connection import Connection, open_catalog, transaction
from catalog.db.sqltext import literal, script
from catalog.view.scope import SampleId
from catalog.view.session import Message, Messages, Session
from loaders.errors import ShardcatError, UsageError

_MOST_LETTERS = 100


@dataclass(frozen=True)
class Tagging:
    id: SampleId
    tag: str
    is_on: bool


def set_tag(session: Session, ask: Tagging) -> Messages:
    if not (0 < len(tag := ask.tag.strip()) <= _MOST_LETTERS and tag.isprintable()):
        raise UsageError(f"A tag is one line of 1 to {_MOST_LETTERS} characters.")
    with open_catalog(session.db):
        pass  # A transaction would make a new catalog, where this one has gone.
    with transaction(session.db) as connection:
        if not views.is_current(connection):  # One of an earlier release has no keys yet.
            datasets = records.load_datasets(connection, session.db)
            views.write_samples_view(connection, datasets.values())
        sql = (
            "SELECT sample_key FROM samples WHERE sample_id = ?::BIGINT AND sample_key IS NOT NULL"
        )
        if not (found := connection.execute(sql, [ask.id]).fetchall()):
            raise ShardcatError("The catalog no longer has this row. Reload the page.")
        pair = [found[0][0], tag]
        connection.execute("DELETE FROM _index.tags WHERE sample_key = ? AND tag = ?", pair)
        if ask.is_on:
            connection.execute("INSERT INTO _index.tags VALUES (?, ?)", pair)
        counts = tag_counts(connection)
    yield {"tags": counts}


def tag_counts(connection: Connection) -> list[Message]:
    """In the order of their first use, each with the condition for its rows."""
    having = "sample_key IN (SELECT sample_key FROM sample_tags WHERE tag = {})"
    return [
        {"label": tag, "rows": rows, "sql": having.format(literal(tag))}
        for tag, rows in connection.sql(script("view/tag_counts")).fetchall()
    ]
