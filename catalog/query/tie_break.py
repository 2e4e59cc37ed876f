"""Make a query's order depend on the data alone, not on threads or the order of builds."""

import json
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from catalog.db.connection import Connection, scalar
from loaders.manifest.header import shard_positions


def identity_order(connection: Connection, shards: pa.Table) -> str:
    """ORDER BY terms for (dataset, shard_index, row_idx), with `{0}` for the sample id."""
    if (np.diff(shards["shard_id"].to_numpy()) > 0).all():
        return "{0}"
    connection.execute("SET VARIABLE shard_ranks = ?", [shard_positions(shards)[1:].tolist()])
    return "getvariable('shard_ranks')[{0} >> 32], {0}"


def with_tie_break(connection: Connection, sql: str, order: str) -> tuple[str, bool]:
    """The query with ties broken by `order`, and whether it has an order of its own.

    A LIMIT without ORDER BY gets `order` too. A query that cannot take more terms is left alone.
    """
    tree = _parse(connection, sql)
    if tree["error"]:
        return sql, False
    node = tree["statements"][0]["node"]
    modifiers = {modifier["type"]: modifier for modifier in node["modifiers"]}
    ordered = "ORDER_MODIFIER" in modifiers
    if not ordered and "LIMIT_MODIFIER" not in modifiers:
        return sql, False
    if not ordered:
        modifiers["ORDER_MODIFIER"] = {"type": "ORDER_MODIFIER", "orders": []}
        at = node["modifiers"].index(modifiers["LIMIT_MODIFIER"])
        node["modifiers"].insert(at, modifiers["ORDER_MODIFIER"])
    own = modifiers["ORDER_MODIFIER"]["orders"]
    for terms in (order.format(_id_expression(connection, node)), "sample_id"):
        extra = _parse(connection, f"SELECT 1 ORDER BY {terms}")["statements"][0]["node"]
        modifiers["ORDER_MODIFIER"]["orders"] = own + extra["modifiers"][0]["orders"]
        try:
            changed = _unparse(connection, tree)
            connection.sql(f"DESCRIBE {changed}").fetchall()
        except duckdb.Error:
            continue
        return changed, ordered
    return sql, ordered


def _id_expression(connection: Connection, node: dict[str, Any]) -> str:
    """What the query selects as sample_id. In a join, the bare name may be ambiguous."""
    for item in node.get("select_list", ()):
        if (item["alias"] or item.get("column_names", [""])[-1]).lower() == "sample_id":
            tree = _parse(connection, "SELECT 1")
            tree["statements"][0]["node"]["select_list"] = [item | {"alias": ""}]
            return f"({_unparse(connection, tree).removeprefix('SELECT ')})"
    return "sample_id"


def _parse(connection: Connection, sql: str) -> Any:
    return json.loads(scalar(connection, "SELECT json_serialize_sql(?::VARCHAR)", sql))


def _unparse(connection: Connection, tree: Any) -> str:
    return str(scalar(connection, "SELECT json_deserialize_sql(?::JSON)", json.dumps(tree)))
