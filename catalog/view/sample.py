"""One row whole, and any one of its values as a file."""

from dataclasses import dataclass, replace
from typing import Annotated

import msgspec
import numpy as np
from PIL import Image

from catalog.annotate.expression.reading import columns_in, parse_expression
from catalog.cards.card import files_in
from catalog.cards.card import spelled as spelled_value
from catalog.cards.reading import Row, Rows
from catalog.cards.style import Style
from catalog.cards.template import html_of
from catalog.db.records import Dataset
from catalog.view.address import Address, checked, id_of
from catalog.view.facts import Facts, references
from catalog.view.rows import cards_of, entry_of
from catalog.view.scope import ALL, Selection, opened
from catalog.view.session import Messages, Session
from loaders.errors import ShardcatError
from loaders.manifest.file import Manifest
from loaders.media.excerpt import for_browsers
from loaders.media.pillow import open_image
from loaders.media.sniff import is_image, is_recording
from loaders.read.options import ReadOptions

_BYTES = "application/octet-stream"


@dataclass(frozen=True)
class Sample(Address):
    find: str = ""


@dataclass(frozen=True)
class File(Address):
    column: str = ""
    item: Annotated[int, msgspec.Meta(ge=0)] | None = None


def sample(session: Session, ask: Sample) -> Messages:
    with opened(session, Selection(ALL if ask.at is None else "")) as scope:
        sample_id = id_of(scope, ask)
        found = f"SELECT dataset FROM samples WHERE sample_id = {sample_id}"
        if not (names := scope.connection.sql(found).fetchall()):
            raise ShardcatError(
                f"The catalog has no sample {sample_id}. Its shard may have changed."
            )
        dataset = scope.datasets[names[0][0]]
        facts = Facts(scope, dataset, sample_id)
        related = [*facts.duplicates(), *facts.neighbors(), *references(scope, ask.at)]
        entries = [entry for each in related for entry in each.pop("entries")]
        yield entry_of(sample_id, ask.at) | {
            "key": facts.key(),
            "tags": scope.tags_of([sample_id]).get(sample_id, []),
            "rules": facts.rules(),
            "related": related,
            "entries": entries or None,
        }
        draft, places = scope.drafted([sample_id, *(int(entry["id"]) for entry in entries)])
        own = scope.manifest and scope.reader(scope.manifest)

    if own and ask.at is not None:
        at, (reader, row) = ask.at, _as_trained(own, ask.at, draft, int(places[0]))
    else:
        reader, at = draft, int(places[0])
        row = _read(reader, at, None)
    style = Style(True, ask.find, entry_of(sample_id, ask.at))
    card = reader.card(at, row, style, _originals(dataset))
    yield {"html": html_of("contents", card), "shard": card.shard, "place": card.place}
    if entries:
        yield from cards_of(draft, places[1:], entries)


def file(session: Session, ask: File) -> Messages:
    """Leave one value in a file, for the server to send."""
    reader = Rows(Manifest(session.manifest)) if session.manifest and ask.at is not None else None
    if reader and ask.column in (reader.columns or [ask.column]):
        position = checked(reader.manifest, ask.at or 0)
    else:
        with opened(session, Selection(ALL)) as scope:
            reader, (position,) = scope.drafted([int(ask.id or -1)])
    if isinstance(row := _read(reader, position, (ask.column,)), str):
        raise ShardcatError(row)
    value, kind = row[ask.column], "text/plain"
    if ask.item is None:
        plain = value.tolist() if isinstance(value, np.ndarray) else value
        content = spelled_value(plain, True).encode(errors="replace")
    elif ask.item >= len(files := files_in(value)):
        raise ShardcatError(f"{ask.column!r} has no file {ask.item} in this row.")
    elif is_image(content := files[ask.item]):
        kind = Image.MIME.get(open_image(content).format or "", _BYTES)
    elif is_recording(content):
        kind, content = for_browsers(content)
    else:
        kind = _BYTES
    if session.file:
        session.file.write_bytes(content)
    yield {"type": kind}


def _as_trained(own: Rows, position: int, draft: Rows, place: int) -> tuple[Rows, Row | str]:
    """A manifest's row, with the columns that the catalog has gained since it was made."""
    if isinstance(row := _read(own, position, None), str):
        return own, row
    dataset = draft.place(place)[1]
    stored = next(each for each in draft.manifest.header.datasets if each.name == dataset)
    later = tuple(column.name for column in stored.columns if column.name not in row)
    if isinstance(more := _read(draft, place, later) if later else {}, str):
        return own, more
    known = {key: file for key, file in draft.tokenizers.items() if key[1] in later}
    return replace(own, tokenizers={**known, **own.tokenizers}), row | more


def _read(reader: Rows, position: int, columns: tuple[str, ...] | None) -> Row | str:
    ((_, row),) = reader.read(np.array([position]), ReadOptions(columns))
    return row


def _originals(dataset: Dataset) -> dict[str, str]:
    """For each column that an annotation computed from one other, that one."""
    found: dict[str, str] = {}
    for part, call in dataset.calls.items():
        inputs = call.get("inputs") or []
        if "sql" in call:
            inputs = list(columns_in(parse_expression(call["sql"])))
        texts = {name for name in inputs if (column := dataset.column(name)) and column.payload}
        if len(sources := texts or set(inputs)) == 1:
            found |= {c.name: min(sources) for c in dataset.columns if c.part == part}
    return found
