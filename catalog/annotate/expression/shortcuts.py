"""Spare a regular expression the rows that it cannot match.

DuckDB runs a pattern over every byte of every row. A search for the `@` that each address must
have is many times faster, and in a row without one the call's value is known.
"""

from dataclasses import dataclass
from typing import Any, Self

from catalog.annotate.expression.patterns import is_quick, required_texts
from catalog.annotate.expression.reading import SCHEMAS, Macro
from catalog.db.sqltext import literal, quoted
from catalog.query.syntax import Node, parse, query_node, unparse

# For each function: how many constants come before its options, and its value without a match.
_CALLS = {"regexp_replace": (2, "{}"), "regexp_matches": (1, "false")}
_HARMLESS_OPTIONS = set("cgmnps")
_MOST_SEARCHES = 3


def with_shortcuts(query: str, macros: list[Macro]) -> str:
    """A query with the same values, types and failures. `macros` are those that it calls."""
    if any(macro.name in ("contains", *_CALLS) for macro in macros):
        return query
    places = {*SCHEMAS, "information_schema", "memory", "temp", *(m.schema.lower() for m in macros)}
    if (changed := _rewritten(tree := query_node(query), places)) == tree:
        return query
    text = unparse(changed)
    # Printing a tree can change its meaning, so the text must parse to that very tree.
    return text if _meaning(parse(text)) == _meaning(changed) else query


def _rewritten(tree: Any, places: set[str]) -> Any:
    """`places` are the names that can stand before a function's, and not mean a column."""
    if isinstance(tree, list):
        return [_rewritten(item, places) for item in tree]
    # A lambda's parameter looks like a column, but may have a collation, which searches follow.
    if not isinstance(tree, dict) or tree.get("class") == "LAMBDA":
        return tree
    if (call := _Call.of(tree, places)) and (shortcut := call.shortcut()):
        return _expression(shortcut) | {"alias": tree["alias"]}
    return {key: _rewritten(value, places) for key, value in tree.items()}


@dataclass(frozen=True)
class _Call:
    """A function of a column, which costs nothing to name twice, and of constant texts."""

    name: str
    column: str
    constants: list[str]

    @classmethod
    def of(cls, node: Node, places: set[str]) -> Self | None:
        """None unless the node is exactly `name(column, ...)` or `column.name(...)`."""
        name = str(node.get("function_name")).lower()
        if node.get("class") != "FUNCTION" or name not in _CALLS or not node["arguments"]:
            return None
        arguments = [argument["expression"] for argument in node["arguments"]]
        texts = [str(argument.get("literal", {}).get("text")) for argument in arguments]
        if len(path := node["qualified_name"]["path"]) == 1:
            call = cls(name, arguments[0].get("column_names", ["?"])[0], texts[1:])
            spelled = call.on(quoted(call.column))
        elif path[0].lower() not in places:
            call = cls(name, path[0], texts)
            spelled = f"{quoted(call.column)}.{name}({', '.join(map(literal, texts))})"
        else:
            return None
        return call if _meaning(_expression(spelled)) == _meaning(node | {"alias": ""}) else None

    def on(self, subject: str) -> str:
        return f"{self.name}({', '.join([subject, *map(literal, self.constants)])})"

    def shortcut(self) -> str | None:
        before_options, unmatched = _CALLS[self.name]
        if not self.constants or set("".join(self.constants[before_options:])) - _HARMLESS_OPTIONS:
            return None
        pattern = self.constants[0]
        if is_quick(pattern) or not (required := required_texts(pattern)[:_MOST_SEARCHES]):
            return None
        text = f"{quoted(self.column)}::VARCHAR"
        lacks = " OR ".join(f"NOT contains({text}, {literal(piece)})" for piece in required)
        # A faulty pattern or replacement must fail in these rows too. DuckDB tries it only once.
        is_sound = f"{self.on(literal(''))} IS NOT NULL"
        known, computed = unmatched.format(text), self.on(quoted(self.column))
        return f"CASE WHEN ({lacks}) AND {is_sound} THEN {known} ELSE {computed} END"


def _expression(text: str) -> Node:
    node: Node = query_node(f"SELECT {text}")["select_list"][0]
    return node


def _meaning(tree: Any) -> Any:
    """Without the places that its nodes have in the text."""
    if isinstance(tree, dict):
        return {k: _meaning(v) for k, v in tree.items() if not k.startswith("query_location")}
    return list(map(_meaning, tree)) if isinstance(tree, list) else tree
