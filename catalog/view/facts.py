"""The rules that a row fails, and the rows that it is related to."""

import re
from dataclasses import dataclass
from typing import Any

from catalog.annotate.expression.reading import macros_in
from catalog.cards.card import spelled as spelled_value
from catalog.db.keys import KEY
from catalog.db.records import Dataset
from catalog.db.sqltext import literal, quoted
from catalog.query.syntax import Node, query_node, unparse, walk
from catalog.view.rows import entry_of
from catalog.view.scope import MANIFEST, Scope
from catalog.view.session import Message

_RULES = "gopher_quality", "gopher_repetition", "fineweb_quality"
_MOST_RELATED = 12


def references(scope: Scope, position: int | None) -> list[Message]:
    found = []
    for name in scope.manifest.header.refs if scope.manifest and position is not None else ():
        sql = f"SELECT {quoted(name)} FROM {MANIFEST} WHERE rowid = {position}"
        ids = scope.connection.sql(sql).fetchall()[0][0]
        ids = [
            each for each in (ids if isinstance(ids, list | tuple) else [ids]) if each is not None
        ]
        found.append(_related("References", name, ids, len(ids)))
    return found


def _related(kind: str, name: str, ids: list[int], total: int, notes: Any = ()) -> Message:
    entries = [entry_of(sample_id, None) for sample_id in ids[:_MOST_RELATED]]
    for entry, note in zip(entries, notes, strict=False):
        entry["value"] = f"{note:.3f}"
    return {"kind": kind, "name": name, "total": total, "shown": len(entries), "entries": entries}


@dataclass(frozen=True)
class Facts:
    """What the dataset's annotations say of a row."""

    scope: Scope
    dataset: Dataset
    sample_id: int

    def key(self) -> str | None:
        return self._values([f"{KEY}::VARCHAR"])[0] if KEY in self.scope.types else None

    def duplicates(self) -> list[Message]:
        found = []
        for part, call in self._made_by("dedup"):
            if not (group := self._column(f"{part}_group")):
                continue
            own, size = self._values([group, self._column(f"{part}_size") or "NULL"])
            if own is not None and size != 1:
                among = f"dataset IN ({', '.join(map(literal, call['dedup']))})"
                others = f"{group} = {own} AND {among} AND sample_id != {self.sample_id}"
                sql = (
                    f"SELECT sample_id FROM samples WHERE {others} ORDER BY 1 LIMIT {_MOST_RELATED}"
                )
                ids = [each for (each,) in self.scope.connection.sql(sql).fetchall()]
                found.append(_related("Duplicates", f"{part}_group", ids, (size or 1) - 1))
        return found

    def neighbors(self) -> list[Message]:
        found = []
        for part, _ in self._made_by("neighbors"):
            names = part, part.removesuffix("neighbors") + "similarities"
            ids, cosines = self._values([self._column(name) or "NULL" for name in names])
            # Until it is run again, an annotation may name rows of shards that have changed.
            among = ", ".join(map(str, ids or [-1]))
            sql = f"SELECT sample_id FROM samples WHERE sample_id IN ({among})"
            known = {each for (each,) in self.scope.connection.sql(sql).fetchall()}
            if pairs := [p for p in zip(ids or (), cosines or (), strict=False) if p[0] in known]:
                ids, cosines = map(list, zip(*pairs, strict=True))
                found.append(_related("Neighbors", part, ids, len(ids), cosines))
        return found

    def rules(self) -> list[Message]:
        """By the catalog's own macros, which the user may have edited."""
        found = []
        columns = [self._column(part) for part, _ in self._made_by("text_stats")]
        macros = macros_in(self.scope.connection) if any(columns) else []
        for column in filter(None, columns):
            for macro in (m for m in macros if m.name in _RULES and len(m.parameters) == 1):
                tree, name = macro.tree, macro.parameters[0]
                parts = tree["children"] if tree["type"] == "CONJUNCTION_AND" else [tree]
                clauses = list(map(_as_sql, parts))
                stats, *passed = self._values(
                    [quoted(name), *clauses], f"{column} AS {quoted(name)}"
                )
                if stats is not None:
                    each = zip(parts, clauses, passed, strict=True)
                    failed = [_failure(p, text, name, stats) for p, text, ok in each if not ok]
                    found.append({"name": f"{macro.name}({column[1:-1]})", "failed": failed})
        return found

    def _made_by(self, option: str) -> list[tuple[str, Any]]:
        return [(part, call) for part, call in self.dataset.calls.items() if option in call]

    def _column(self, name: str) -> str | None:
        column = self.dataset.column(name)
        return quoted(column.sql_name) if column and not column.payload else None

    def _values(self, expressions: list[str], of: str = "*") -> tuple[Any, ...]:
        view = f"by_dataset.{quoted(self.dataset.name)}"
        row = f"SELECT {of} FROM {view} WHERE sample_id = {self.sample_id}"
        return self.scope.connection.sql(
            f"SELECT {', '.join(expressions)} FROM ({row})"
        ).fetchall()[0]


def _as_sql(expression: Node) -> str:
    return unparse(query_node("SELECT 1") | {"select_list": [expression]}).removeprefix("SELECT ")


def _failure(clause: Node, text: str, parameter: str, stats: dict[str, Any]) -> Message:
    """A rule as people would write it, and the row's values of the fields that it reads."""
    text = re.sub(r"CAST\(([\d.]+) AS FLOAT\)", r"\1", text).replace(f"{parameter}.", "")
    names = (node["column_names"][-1] for node in walk(clause) if "column_names" in node)
    values = (spelled_value(stats[name], False) for name in dict.fromkeys(names) if name in stats)
    return {
        "rule": text[1:-1] if re.fullmatch(r"\([^()]*\)", text) else text,
        "value": ", ".join(values),
    }
