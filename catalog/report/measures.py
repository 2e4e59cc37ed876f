"""Choose the columns that a report shows, and aggregate them in DuckDB."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from catalog.db.connection import Connection
from catalog.db.sqltext import quoted, script
from catalog.inspect.listing import Listing
from loaders.arrays.columns import Array

_PROFILED_ROWS = 50_000
_MOST_COLUMNS = 40
_MOST_CATEGORIES = 50
_BINS = 40
_SEGMENTS = 50
_WHOLE = {
    f"{sign}{kind}" for sign in ("", "u") for kind in ("tinyint", "smallint", "integer", "bigint")
}
_NUMBERS = {*_WHOLE, "float", "double", "decimal"}


@dataclass(frozen=True)
class Scale:
    """Equal bins from `low`, of the values or of their logarithms."""

    low: float
    width: float
    bins: int
    log: bool

    @property
    def edges(self) -> Array:
        edges = self.low + self.width * np.arange(self.bins + 1)
        return 10**edges if self.log else edges


def profile(
    connection: Connection, table: str, rows: int, key: str, columns: Sequence[str]
) -> tuple[list[str], dict[str, Scale]]:
    """The columns with a few values, and a scale for those with numbers, which may be both.

    It judges by some of the rows, which the integer expression `key` picks.
    """
    relation = connection.sql(f"FROM {table}")
    kinds = {name: kind.id for name, kind in zip(relation.columns, relation.types, strict=True)}
    usable = [c for c in columns if kinds[c] in {*_NUMBERS, "varchar", "boolean"}][:_MOST_COLUMNS]
    categories: list[str] = []
    scales: dict[str, Scale] = {}
    if not usable:
        return categories, scales
    some = {"columns": ", ".join(map(quoted, usable)), "step": rows // _PROFILED_ROWS | 1}
    connection.execute(script("inspect/some_rows", table=table, key=key, **some))
    for name in usable:
        number = f"{quoted(name) if kinds[name] in _NUMBERS else 'NULL'}::DOUBLE"
        sql = script("inspect/profile", table="_some", column=quoted(name), number=number)
        distinct, filled, bulk = connection.sql(sql).fetchall()[0]
        is_size = name == "tokens" or name.endswith("_length")
        if 1 < distinct <= min(_MOST_CATEGORIES, filled // 2) and not is_size:
            categories.append(name)
        if distinct > 2 and bulk and 0 < bulk[2] - bulk[0] < math.inf:
            scales[name] = _scale(bulk[0], bulk[1], bulk[2], kinds[name] in _WHOLE)
    return categories, scales


def _scale(low: float, median: float, high: float, whole: bool) -> Scale:
    if whole and low >= 0 and high > max(10 * median, 100):
        start = math.log10(max(low, 1))
        return Scale(start, (math.log10(high) - start) / _BINS, _BINS, log=True)
    if whole:
        # Bins that held unequal numbers of integers would draw a comb.
        width: float = math.ceil((high - low + 1) / _BINS)
        return Scale(low - 0.5, width, math.ceil((high - low + 1) / width), log=False)
    # Round edges make filters that can be read.
    least = max((high - low) / _BINS, sys.float_info.min)
    power = 10.0 ** math.floor(math.log10(least))
    width = next(step * power for step in (1, 2, 2.5, 5, 10) if step * power >= least)
    low = math.floor(low / width) * width
    return Scale(low, width, max(math.ceil((high - low) / width), 1), log=False)


def histogram(connection: Connection, listing: Listing, column: str, scale: Scale) -> Array:
    """Each bin's share of the rows that have a finite number."""
    value = f"TRY_CAST({quoted(column)} AS DOUBLE)"
    sql = script(
        "inspect/histogram",
        table=listing.table,
        value=f"log10(CASE WHEN {value} < 1 THEN 1 ELSE {value} END)" if scale.log else value,
        low=f"'{scale.low!r}'::DOUBLE",
        width=f"'{scale.width!r}'::DOUBLE",
        bins=scale.bins,
    )
    counts = np.zeros(scale.bins)
    for at, count in connection.sql(sql).fetchall():
        counts[at] = count
    return counts / max(float(counts.sum()), 1)


def along_order(
    connection: Connection, listing: Listing, column: str, values: list[str | None], unit: str
) -> Array:
    """Shares in each segment of a manifest: a row for each of `values`, then one for the rest."""
    segments = min(_SEGMENTS, max(listing.rows // 20, min(listing.rows, 10)))
    sql = script(
        "inspect/order",
        table=listing.table,
        rows=listing.rows,
        segments=segments,
        column=quoted(column),
        amount="sum(tokens)" if unit == "tokens" else "count(*)",
    )
    totals = np.zeros((len(values) + 1, segments))
    for segment, number, amount in connection.execute(sql, {"values": values}).fetchall():
        totals[number - 1, segment] = amount
    shares: Array = totals / totals.sum(axis=0).clip(1)
    return shares
