"""A page of the chosen rows, sorted or in groups, and what there is to choose from."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np

from catalog.cards.reading import Rows
from catalog.cards.style import Style
from catalog.cards.template import html_of
from catalog.db.sqltext import script
from catalog.view.columns import Column, column_named, columns_of, label_of
from catalog.view.scope import Scope, Selection, opened
from catalog.view.search import searched_columns
from catalog.view.session import Message, Messages, Session
from catalog.view.tags import tag_counts
from loaders.arrays.columns import Ints
from loaders.media.sniff import medium_of

RANDOM = "*"
"""In place of a column to sort by."""
_GROUPS, _ROWS_OF_GROUP = 10, 6


@dataclass(frozen=True)
class Page(Selection):
    sort: str = ""
    descending: bool = False
    group: str = ""
    page: Annotated[int, msgspec.Meta(ge=0, le=2**40)] = 0
    size: Annotated[int, msgspec.Meta(ge=1, le=200)] = 60
    find: str = ""


def overview(session: Session, ask: Selection) -> Messages:
    with opened(session, Selection(ask.source)) as scope:
        columns = columns_of(scope).values()
        sizes = scope.connection.sql("SELECT dataset, rows FROM datasets").fetchall()
        stored = (c for name in scope.names for c in scope.datasets[name].columns)
        yield {
            "catalog": session.db.path.name,
            "manifest": session.manifest and os.path.basename(session.manifest),
            "hasState": session.state is not None,
            "datasets": [{"name": name, "rows": rows} for name, rows in sizes],
            "columns": [{"name": c.name, "sql": c.sql, "kind": c.kind} for c in columns],
            "searched": list(searched_columns(scope)),
            "hasPictures": any(
                c.kind == "image" or medium_of(f"_.{c.field}") == "video" for c in stored
            ),
            "tags": tag_counts(scope.connection) if scope.has_tags else [],
            "version": scope.version,
        }


def rows(session: Session, ask: Page) -> Messages:
    with opened(session, ask) as scope:
        columns = columns_of(scope)
        shown = "NULL" if ask.sort in ("", RANDOM) else column_named(columns, ask.sort).sql
        keys = [("draw_key" if ask.sort == RANDOM else shown, ask.descending)] * bool(ask.sort)
        keys.append((scope.order, ask.descending and not ask.sort))
        row = f"row(sample_id, {scope.position}, ({shown})::VARCHAR)"
        if ask.group:
            listed, groups, has_more = _grouped(
                scope, ask, column_named(columns, ask.group), row, keys
            )
        else:
            (listed, has_more), groups = _sorted(scope, ask, row, keys), None
        ids = [sample for sample, *_ in listed]
        tags = scope.tags_of(ids)
        entries = [
            entry_of(sample, at)
            | {"value": value and label_of(value), "tags": tags.get(sample, [])}
            for sample, at, value in listed
        ]
        yield {"entries": entries, "groups": groups, "hasMore": has_more, "version": scope.version}
        if not listed:
            return
        if scope.manifest:
            reader, positions = scope.reader(scope.manifest), np.array([at for _, at, _ in listed])
        else:
            reader, positions = scope.drafted(ids)
    yield from cards_of(reader, positions, entries, ask.find)


def entry_of(sample: int | None, at: int | None) -> Message:
    """How the page knows a row: by its id in the catalog, or its position in the manifest."""
    return {"id": None if sample is None else str(sample), "at": at}


def cards_of(reader: Rows, positions: Ints, entries: Sequence[Message], find: str = "") -> Messages:
    styles = [Style(find=find, files={"id": e["id"], "at": e["at"]}) for e in entries]
    for place, card in reader.cards(positions, styles):
        yield {"cards": {place: html_of("with_place", card)}}


_Keys = list[tuple[str, bool]]
"""SQL to sort by, each with whether it descends."""


def _sorted(scope: Scope, ask: Page, row: str, keys: _Keys) -> tuple[list[Any], bool]:
    order = ", ".join(f"{sql} {_direction(descends)}" for sql, descends in keys)
    page = f"LIMIT {ask.size + 1} OFFSET {ask.page * ask.size}"
    sql = f"SELECT {row} {scope.rows()} ORDER BY {order} {page}"
    found = [each for (each,) in scope.connection.sql(sql).fetchall()]
    return found[: ask.size], len(found) > ask.size


def _grouped(
    scope: Scope, ask: Page, column: Column, row: str, keys: _Keys
) -> tuple[list[Any], list[Message], bool]:
    sql = script(
        "view/groups",
        rows=scope.rows(),
        group=column.category,
        tokens=scope.tokens,
        row=row,
        key=", ".join(f"{sql}, '{_direction(descends)}'" for sql, descends in keys),
        each=_ROWS_OF_GROUP,
        limit=_GROUPS + 1,
        offset=ask.page * _GROUPS,
    )
    found = scope.connection.sql(sql).fetchall()
    groups = [
        {"label": label_of(value), "sql": column.equal_to(value), "rows": count, "tokens": tokens}
        | {"shown": len(first)}
        for value, count, tokens, first in found[:_GROUPS]
    ]
    return [each for *_, first in found[:_GROUPS] for each in first], groups, len(found) > _GROUPS


def _direction(descends: bool) -> str:
    return f"{'DESC' if descends else 'ASC'} NULLS LAST"
