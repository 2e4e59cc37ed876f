"""The columns and the macros that an expression names, by DuckDB's parser."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import groupby

from catalog.db.connection import Connection
from catalog.db.sqltext import quoted, script
from catalog.query.syntax import Node, parse, query_node, walk
from loaders.errors import UsageError

SCHEMAS = {"main", "system", "pg_catalog", "_index"}
_NOT_OF_ONE_ROW = {
    "WINDOW": "a window",
    "SUBQUERY": "a subquery",
    "STAR": "`*` or COLUMNS",
    "POSITIONAL_REFERENCE": "a column's number",
    "PARAMETER": "a parameter",
}
ONE_ROW = (
    "It must give one value for each row, from the columns that it names. For a row's own list, "
    "use functions such as list_transform and list_sum. For other rows or files, use `catalog "
    "query`."
)


@dataclass(frozen=True)
class Macro:
    """One overload of a scalar macro. DuckDB does not list its parameters' defaults."""

    schema: str
    name: str
    parameters: list[str]
    types: list[str | None]
    body: str

    @property
    def tree(self) -> Node:
        tree: Node = query_node(f"SELECT {self.body}")["select_list"][0]
        return tree

    @property
    def overload(self) -> str:
        pairs = zip(self.parameters, self.types, strict=True)
        spelled = ", ".join(f"{quoted(name)} {kind or ''}" for name, kind in pairs)
        return f"({spelled}) AS {self.body}"


def macros_in(connection: Connection) -> list[Macro]:
    """Those that are stored in a catalog."""
    rows = connection.execute(script("annotate/macros")).fetchall()
    return [Macro(*row) for row in rows]


def parse_expression(text: str) -> Node:
    """Its tree. Anything more than one expression is refused."""
    # Bare, it cannot close a parenthesis. In parentheses, it can have no alias and no clause.
    bare, node = parse(f"SELECT {text}\n"), parse(f"SELECT ({text}\n)")
    if bare is None or node is None or len(bare.get("select_list", ())) != 1:
        raise UsageError(
            f"--sql is {text!r}, which is not one DuckDB expression. Give one such as "
            '"lower(text)", with no SELECT, FROM or AS.'
        )
    tree: Node = node["select_list"][0]
    refuse_other_rows(tree, "--sql")
    return tree


def refuse_other_rows(tree: Node, whose: str) -> None:
    for node in walk(tree):
        if what := _NOT_OF_ONE_ROW.get(str(node.get("class"))):
            raise UsageError(f"{whose} has {what}. {ONE_ROW}")


def functions_in(tree: Node) -> list[str]:
    calls = (node for node in walk(tree) if node.get("class") == "FUNCTION")
    return sorted({call["function_name"].lower() for call in calls})


def columns_in(tree: object, bound: Collection[str] = ()) -> Iterator[str]:
    """As they are spelled. `bound` has the parameters of enclosing lambdas, in lower case."""
    if isinstance(tree, list):
        for item in tree:
            yield from columns_in(item, bound)
    if not isinstance(tree, dict):
        return
    if tree.get("class") == "LAMBDA" and tree["syntax_type"] == "LAMBDA_KEYWORD":  # `->` is JSON's.
        own = [name.lower() for name in columns_in(tree["lhs"])]
        yield from columns_in(tree["expr"], [*bound, *own])
        return
    names = tree["column_names"][:1] if tree.get("class") == "COLUMN_REF" else []
    if tree.get("class") == "FUNCTION":  # `text.lower()` is parsed as a function of a schema.
        names = [n for n in tree["qualified_name"]["path"][:-1][:1] if n.lower() not in SCHEMAS]
    yield from (name for name in names if name and name.lower() not in bound)
    yield from columns_in(list(tree.values()), bound)


def macros_used(tree: Node, known: list[Macro]) -> list[Macro]:
    """Those that it calls, also through others. Each comes after those that it calls."""
    used, seen = list[Macro](), set[str]()

    def visit(caller: Node) -> None:
        for name in functions_in(caller):
            if name not in seen:
                seen.add(name)
                overloads = [macro for macro in known if macro.name == name]
                for macro in overloads:
                    visit(macro.tree)
                used.extend(overloads)

    visit(tree)
    return used


def definitions(macros: list[Macro]) -> Iterator[str]:
    """The statements that make them in another database."""
    for (schema, name), overloads in groupby(macros, lambda macro: (macro.schema, macro.name)):
        yield f"CREATE SCHEMA IF NOT EXISTS {quoted(schema)}"
        spelled = ", ".join(macro.overload for macro in overloads)
        yield f"CREATE MACRO {quoted(schema)}.{quoted(name)}{spelled}"
