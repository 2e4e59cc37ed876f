"""Histograms: which columns get one, and the rows in each bar."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import duckdb

from catalog.db.connection import scalar
from catalog.db.sqltext import quoted, script
from catalog.report.measures import Scale, profile
from catalog.view.columns import Column, column_named, columns_of, label_of
from catalog.view.scope import Scope, Selection, opened
from catalog.view.session import Message, Messages, Session
from loaders.errors import UsageError

_USUAL_CHARTS, _MOST_BARS, _MOST_BINS = 6, 200, 1000
_FEW_NUMBERS, _CLASSES = 8, ("label", "cls", "class", "label_id", "cluster")
_TELLING = "stage", "component", "dataset", "split", "label", "class_names", "domain"
_DULL = (
    *("shard", "row_idx", "id", "image_id", "label_id", "dup_group"),
    *("first_label", "input_ids_length", "labels_length"),
)


@dataclass(frozen=True)
class Charts(Selection):
    columns: list[str] | None = None
    """By default, a few whose values vary."""


@dataclass(frozen=True)
class Counts(Selection):
    charts: dict[str, Scale | None] = field(default_factory=dict)
    """A column with no scale is counted by value."""


def charts(session: Session, ask: Charts) -> Messages:
    """Each chart's scale, and its bars over the whole corpus."""
    with opened(session, Selection(ask.source)) as scope:
        columns = columns_of(scope)
        wanted = [column for column in columns.values() if column.name not in _DULL]
        if ask.columns is not None:
            wanted = [columns[name] for name in ask.columns if name in columns]
        sides = {  # With no manifest, the second takes the place of the first.
            f"FROM {scope.table}": [column for column in wanted if not column.in_corpus],
            f"FROM {scope.corpus}": [column for column in wanted if column.in_corpus],
        }
        scales: dict[str, Scale | None] = {}
        for rows, some in sides.items():
            scales |= _scales(scope, rows, some)
        names = [column.name for column in wanted]
        if ask.columns is None:
            names = [name for name in names if name in scales or name in _TELLING]
            names.sort(
                key=lambda name: (name not in _TELLING, name.endswith("_length"), "." in name)
            )
            del names[_USUAL_CHARTS:]
        cuts = {name: scales.get(name) for name in names}
        scales = {n: None if _has_bars(columns[n], cut) else cut for n, cut in cuts.items()}
        yield {"charts": [{"name": n, "scale": scales[n], "cut": cuts[n]} for n in names]}
        for rows, some in sides.items():
            own = {column: scales[column.name] for column in some if column.name in scales}
            if own or rows == f"FROM {scope.corpus}":
                yield _counted(scope, rows, own)  # The corpus's totals come last.


def counts(session: Session, ask: Counts) -> Messages:
    if not all(0 < s.bins <= _MOST_BINS and s.width > 0 for s in ask.charts.values() if s):
        raise UsageError(f"A histogram has 1 to {_MOST_BINS:,} bins, each of some width.")
    with opened(session, ask) as scope:
        columns = columns_of(scope)
        wanted = {column_named(columns, name): scale for name, scale in ask.charts.items()}
        yield _counted(scope, scope.rows(), wanted) | {"version": scope.version}


def _has_bars(column: Column, scale: Scale | None) -> bool:
    """Whether its numbers are few, or name classes. They can still be cut."""
    is_few = scale is not None and _is_unit(column, scale) and scale.bins <= _FEW_NUMBERS
    return column.kind == "whole" and (is_few or column.name.endswith(_CLASSES))


def _scales(scope: Scope, rows: str, columns: Sequence[Column]) -> dict[str, Scale | None]:
    """Of the columns that vary: None for those with a few values."""
    if not (usable := [c for c in columns if c.kind in ("whole", "real", "flag", "text")]):
        return {}
    values = ", ".join(f"{column.sql} AS {quoted(column.name)}" for column in usable)
    count = scalar(scope.connection, f"SELECT count(*) {rows}")
    table, names = f"(SELECT sample_id, {values} {rows})", [column.name for column in usable]
    categories, scales = profile(scope.connection, table, count, "sample_id", names)
    return {**dict.fromkeys(categories), **scales}


def _counted(scope: Scope, rows: str, scales: dict[Column, Scale | None]) -> Message:
    """All but lists are counted in one scan, so the filter is worked out once."""
    columns = [column for column in scales if column.kind != "list"]
    keys = [f"k{at}" for at in range(len(columns))]
    # Where each number has a bin of its own, it is cheaper to find that after counting.
    early = {c: s for c, s in scales.items() if s and not _is_unit(c, s)}

    def count(form: str) -> None:
        values = (
            form.format(_place(c.sql, early[c])) if c in early else c.category for c in columns
        )
        sql = script(
            "view/counts",
            rows=rows,
            tokens=scope.tokens,
            values="".join(f", {value} AS {key}" for key, value in zip(keys, values, strict=True)),
            sets=", ".join(f"({', '.join(keys[n : n + 2])})" for n in range(0, len(keys) or 1, 2)),
            keys="".join(f", {key}, grouping({key}) AS {key}_is_out" for key in keys),
        )
        scope.connection.execute(sql)

    try:
        count("({} - 0.5::DOUBLE)::SMALLINT")  # The cast rounds, and is faster than `floor`.
    except duckdb.ConversionException:  # A value is NaN, or far beyond its scale.
        count("floor({})")
    bars: Message = {}
    for key, column in zip(keys, columns, strict=True):
        bar, most = key, _MOST_BARS
        if scale := scales[column]:
            bar = key if column in early else f"floor({_place(key, scale)})"
            bar = (
                f"if(NOT isnan({bar}::DOUBLE), least(greatest({bar}, 0), {scale.bins - 1}), {bar})"
            )
            most = scale.bins + 2
        own = scope.connection.sql(script("view/bars", key=key, bar=bar, most=most)).fetchall()
        bars[column.name] = _binned(column, scale, own) if scale else _by_value(column, own)
    for column in scales.keys() - columns:
        sql = script("view/items", rows=rows, column=column.sql, most=_MOST_BARS)
        bars[column.name] = _by_value(column, scope.connection.sql(sql).fetchall())
    one_set = '"@counts"' + " WHERE NOT k0_is_out" * bool(keys)
    sql = f"SELECT sum(rows)::BIGINT, sum(tokens)::BIGINT FROM {one_set}"
    total, tokens = scope.connection.sql(sql).fetchall()[0]
    return {"rows": total or 0, "tokens": tokens, "bars": bars}


def _is_unit(column: Column, scale: Scale) -> bool:
    return column.kind == "whole" and scale.width == 1 and not scale.log


def _place(number: str, scale: Scale) -> str:
    """In bins from the scale's start. What lies beyond it costs less to sort out after counting."""
    value, width = f"{number}::DOUBLE", scale.width
    if scale.log:  # Of the number if it is positive. `greatest` would turn NULL into a number.
        value, width = f"ln(({value} + abs({value})) / 2 + 1e-9)", width * math.log(10)
    # A value on an edge belongs to the bin above, whichever way it was rounded.
    shift = scale.low / scale.width - 1e-6
    return f"{value} * '{1 / width!r}'::DOUBLE - '{shift!r}'::DOUBLE"


_Bars = Sequence[tuple[str | None, int, int | None]]
"""Each has a value, its rows and their tokens."""


def _binned(column: Column, scale: Scale, found: _Bars) -> Message:
    edges = [float(f"{edge:.12g}") + 0.0 for edge in scale.edges.round(12 - _digits(scale))]
    by_bin = {value and float(value): (rows, tokens or 0) for value, rows, tokens in found}
    rows, tokens = zip(*(by_bin.get(at, (0, 0)) for at in range(scale.bins)), strict=True)
    return {
        "edges": [
            str(math.ceil(e) if column.kind == "whole" else e).removesuffix(".0") for e in edges
        ],
        "rows": rows,
        "tokens": tokens,
        "nans": sum(rows for value, rows, _ in found if value in ("nan", "-nan")),
        "nulls": by_bin.get(None, (0, 0))[0],
    }


def _digits(scale: Scale) -> int:
    return 0 if scale.log else math.floor(math.log10(scale.width)) + 4


def _by_value(column: Column, found: _Bars) -> Message:
    def condition(value: str | None) -> str:
        return column.having(value or "") if column.kind == "list" else column.equal_to(value)

    values = [{"label": label_of(v), "sql": condition(v), "rows": rows} for v, rows, _ in found]
    return {"values": values}
