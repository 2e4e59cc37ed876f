"""Ask DuckDB whether a query gives the same values each time that it runs."""

import json
from collections.abc import Iterator
from typing import Any

from catalog.db.connection import Connection, scalar
from catalog.db.sqltext import script

# Others may sample, or depend on the order in which threads deliver rows, as a LIMIT, a window
# and a sum of floats do.
_ROW_BY_ROW = {"LOGICAL_PROJECTION", "LOGICAL_FILTER", "LOGICAL_DUMMY_SCAN"}


def is_repeatable(connection: Connection, query: str) -> bool:
    """True only where the bound plan, in which macros and views are expanded, proves it.

    A query that reads a table is never proven, so give it one row of constants to read.
    """
    with connection.cursor() as probe:  # Temporary macros end with it.
        probe.execute(script("select/hide_clock"))
        plan = scalar(probe, "SELECT json_serialize_plan(?::VARCHAR, optimize := false)", query)
    nodes = list(_objects(json.loads(plan)))
    steps = {kind for node in nodes if (kind := str(node.get("type"))).startswith("LOGICAL_")}
    if not steps or steps - _ROW_BY_ROW:
        return False
    calls = [_signature(node) for node in nodes if node.get("type") == "BOUND_FUNCTION"]
    return not calls or _are_consistent(connection, calls)


def _objects(value: object) -> Iterator[dict[str, Any]]:
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), dict):
            yield value
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def _signature(call: dict[str, Any]) -> tuple[str, list[str]]:
    return call["qname"]["path"][-1], [kind["id"] for kind in call["arguments"]]


def _are_consistent(connection: Connection, calls: list[tuple[str, list[str]]]) -> bool:
    """Where a function's overloads differ, as those of `+` do, the call's own one decides."""
    names = {"names": list({name for name, _ in calls})}
    overloads = connection.execute(script("select/consistent_functions"), names).fetchall()
    good = [(name, types) for name, types, consistent in overloads if consistent]
    always = {name for name, _ in good} - {name for name, _, ok in overloads if not ok}
    return all(name in always or (name, types) in good for name, types in calls)
