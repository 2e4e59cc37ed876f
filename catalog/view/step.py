"""A rank's batch at any step of a run, and the steps that hold a sample."""

from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np

from catalog.cards.reading import Row, Rows
from catalog.cards.template import html_of
from catalog.cards.tokens import tokens_of
from catalog.db.connection import scalar
from catalog.inspect.trace import TraceRequest, trace
from catalog.query.runs import Run
from catalog.view.rows import cards_of, entry_of
from catalog.view.scope import ALL, MANIFEST, SampleId, Selection, opened
from catalog.view.session import Message, Messages, Session
from loaders.arrays.columns import IGNORED, as_list
from loaders.errors import UsageError
from loaders.feed.pack_labels import labels_of
from loaders.manifest.file import Manifest
from loaders.order.batching.pack import Pack
from loaders.order.batching.segments import segments_of
from loaders.order.plan import Step
from loaders.order.seams import Documents
from loaders.read.options import ReadOptions

_ROWS, _SEQUENCES, _MOST_STEPS = 60, 4, 200
_Index = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
_Count = Annotated[int, msgspec.Meta(ge=1, le=2**31)]


@dataclass(frozen=True)
class Batch:
    step: _Index | None = None
    """From the run's start. By default, the last that the state has taken."""
    ranks: _Count = 1
    rank: _Index = 0
    page: _Index = 0


@dataclass(frozen=True)
class Held:
    id: SampleId
    ranks: _Count = 1


def run_of(session: Session) -> Run:
    if session.manifest is None or session.state is None:
        raise UsageError("To see steps, start with `catalog view MANIFEST --state FILE`.")
    (run := Run.of(Manifest(session.manifest), session.state)).check_values()
    return run


def step(session: Session, ask: Batch) -> Messages:
    plan = (run := run_of(session)).plan
    taken, steps = plan.steps_before(run.epoch) + run.step, plan.steps_before(run.epoch + 1)
    number = max(taken - 1, 0) if ask.step is None else ask.step
    yield {"step": number, "steps": steps, "taken": taken}
    if number >= steps:
        raise UsageError(f"The saved epoch ends with step {steps - 1:,}. Give a later --state.")
    epoch, within = plan.place_of(number)
    if (size := plan.size_at(epoch, within)) % ask.ranks or ask.rank >= ask.ranks:
        raise UsageError(
            f"There is no rank {ask.rank} of {ask.ranks}. Give the number of ranks that the run "
            f"had, which divides its global batch of {size:,}."
        )
    own = next(plan.walk(epoch, within, ask.rank, ask.ranks))
    with opened(session, Selection(ALL)) as scope:
        reader = scope.reader(plan.manifest)
    count = own.documents.sequences if own.documents else len(own.positions)
    each = _SEQUENCES if own.documents else _ROWS
    shown = range(count)[ask.page * each :][:each]
    yield {"epoch": epoch, "count": count, "isPadding": own.is_padding, "pages": -(-count // each)}
    if own.documents and isinstance(rule := plan.options.batching, Pack):
        yield from _sequences(reader, own, own.documents, rule, shown)
    elif shown:
        positions = own.positions[shown.start : shown.stop]
        yield {"entries": (entries := [entry_of(None, at) for at in positions.tolist()])}
        yield from cards_of(reader, positions, entries)


def steps(session: Session, ask: Held) -> Messages:
    run = run_of(session)
    manifest = run.plan.manifest
    with opened(session, Selection()) as scope:  # A manifest of another catalog has other ids.
        at = scalar(
            scope.connection, f"SELECT min(rowid) FROM {MANIFEST} WHERE sample_id = {ask.id}"
        )
    if at is None:
        yield {"isAbsent": True}
        return
    (sample,) = manifest.numbers(np.array([at]), "sample_id")
    request = TraceRequest(state=run.given, sample=int(sample), world_size=ask.ranks)
    found = [row for row in trace(manifest, request) if not row["is_padding"]]
    taken = run.plan.steps_before(run.epoch) + run.step
    keys = "step", "epoch", "rank", "token_start", "token_end"
    held = [{key: row.get(key) for key in keys} for row in found[:_MOST_STEPS]]
    yield {"held": held, "total": len(found), "taken": taken}


def _sequences(reader: Rows, own: Step, documents: Documents, rule: Pack, shown: range) -> Messages:
    """A state has neither `eos_id` nor `labels` of its `Pack`, so these go by their defaults."""
    bounds, rows = segments_of(documents, rule.length, None)
    sizes, sequences = np.diff(bounds), bounds[:-1] // rule.length
    # Rows' tokens are laid end to end, so a part starts where the parts before it have left off.
    laid = np.cumsum(sizes * (rows >= 0)) - sizes
    starts = laid - (np.cumsum(documents.taken) - documents.taken - documents.skips)[rows]
    wanted = np.unique(rows[np.isin(sequences, shown) & (rows >= 0)])
    labels = labels_of(reader.manifest, rule)
    names = tuple(name for name in (rule.column, labels) if name)
    is_stored = rule.column in (reader.columns or names)  # A transform may have made it.
    found = reader.read(own.positions[wanted], ReadOptions(names if is_stored else ()))
    values = {int(wanted[at]): row for at, row in found}
    strata = [name for name in ("stage", "component") if name in reader.manifest.carried]
    for sequence in shown:
        parts: list[Message] = []
        for at in np.flatnonzero(sequences == sequence).tolist():
            if (row := int(rows[at])) < 0:
                parts.append({"tokens": int(sizes[at])})
                continue
            position, start = int(own.positions[row]), int(starts[at])
            shard, dataset, number = reader.place(position)
            part: Message = {"place": f"{dataset} · {shard} · row {number:,}", "start": start}
            mixed = (
                reader.manifest.take(own.positions[row : row + 1], strata).items() if strata else ()
            )
            part["strata"] = [f"{name} {as_list(values)[0]}" for name, values in mixed]
            part |= {"tokens": int(sizes[at]), "length": int(documents.lengths[row])}
            file, span = reader.tokenizer(dataset, rule.column), slice(start, start + sizes[at])
            parts.append(entry_of(None, position) | part | _text(values[row], span, file, *names))
        yield {"sequences": [{"number": sequence, "length": rule.length, "parts": parts}]}


def _text(
    row: Row | str, span: slice, file: str | None, column: str, labels: str | None = None
) -> Message:
    if isinstance(row, str) or row.get(column) is None:
        return {
            "problem": row if isinstance(row, str) else f"{column!r} is not stored in this row."
        }
    ids, own = np.asarray(row[column])[span], None
    if labels:  # A dataset that has none is trained on all its tokens.
        own = np.array(ids if row.get(labels) is None else row[labels][span], np.int64)
        own[:1] = IGNORED
    tokens = tokens_of(column, ids, own, file, len(ids))
    return {"trained": tokens.trained, "html": html_of("token_text", tokens)}
