"""Refuse an expression whose values would depend on the batches, the clock or the machine."""

from catalog.annotate.expression.reading import (
    ONE_ROW,
    Macro,
    columns_in,
    functions_in,
    macros_used,
    refuse_other_rows,
)
from catalog.db.connection import Connection
from catalog.db.sqltext import script
from catalog.query.syntax import Node
from loaders.errors import UsageError

# The binder expands these itself, so they are not listed as aggregates.
_CHANGE_THE_ROWS = {"unnest", "unlist"}
_VARIES = (
    "whose value can change from run to run. Write a constant, or for a repeatable draw use "
    "bucket(COL, n)."
)


def check_expression(connection: Connection, tree: Node, own: list[Macro]) -> None:
    """Look into it and all the macros that it calls. `own` are those of the catalog."""
    macros, is_aggregate = _built_in(connection)
    own_names = {macro.name for macro in own}

    def check_calls(caller: Node, whose: str) -> None:
        for name in functions_in(caller):
            if name == "payload" and name not in own_names:
                raise UsageError(f"{whose} calls payload(). Just name the column, as in `text`.")
            if name in is_aggregate and name not in own_names:
                why = f"which works across rows. {ONE_ROW}" if is_aggregate[name] else _VARIES
                raise UsageError(f"{whose} calls {name}(), {why}")

    check_calls(tree, "--sql")
    built_in = [macro for macro in macros if macro.name not in own_names]
    for macro in macros_used(tree, own + built_in):
        whose = f"In --sql, the macro {macro.name}()"
        refuse_other_rows(macro.tree, whose)
        check_calls(macro.tree, whose)
        # A macro can read no column, so any other name is a keyword such as current_date.
        known = [name.lower() for name in (*macro.parameters, *(m.schema for m in own))]
        for keyword in columns_in(macro.tree, known):
            raise UsageError(f"{whose} reads {keyword}, {_VARIES}")


def _built_in(connection: Connection) -> tuple[list[Macro], dict[str, bool]]:
    """DuckDB's macros, and for each function that is unfit, whether it works across rows."""
    rows = connection.execute(script("annotate/built_in")).fetchall()
    macros = [Macro(schema, name, *rest) for name, each, _ in rows for schema, *rest in each or ()]
    unfit = {name: is_aggregate for name, _, is_aggregate in rows if is_aggregate is not None}
    return macros, unfit | dict.fromkeys(_CHANGE_THE_ROWS, True)
