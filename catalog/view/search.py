"""Find words in rows, payload included, with the catalog released while shards are read."""

import json
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from catalog.annotate.expression.sandbox import Evaluator, sealed
from catalog.db import records
from catalog.db.sqltext import literal, quoted
from catalog.query.payload import as_payload, payload_types
from catalog.view.scope import Scope, Selection, opened, spelled
from catalog.view.session import Messages, Session
from loaders.arrays.columns import Ints, is_list, is_text
from loaders.arrays.json_text import JSON
from loaders.errors import ShardcatError, UsageError, raise_if_machine
from loaders.manifest.header import ROW_MASK
from loaders.read.scan import Shard

MOST_HITS = 10_000
_ROWS_AT_ONCE, _CANDIDATES_AT_ONCE = 2048, 2_000_000
_REPORT_SECONDS = 0.2
_KEYS = r'[{,]"(?:[^"\\]|\\.)*":'


@dataclass(frozen=True)
class Search(Selection):
    find: str = ""
    within: str = ""
    """A column. By default, all that have text."""


@dataclass(frozen=True)
class Searched:
    """A column that has text."""

    name: str
    indexed: str | None
    """Its name in SQL. None for payload."""
    keys: frozenset[str] | None
    """Those of its structs, in lower case. None if it is plain text."""

    def having(self, words: str, value: str | None = None) -> str:
        """The condition. `value` stands for the column where its values are at hand."""
        value = value or self.indexed or f"payload(sample_id, {literal(self.name)})"
        if self.keys is not None:
            value = f"to_json({value})"
            if any(words.lower() in key for key in self.keys):  # Every chat has a `content`.
                value = f"regexp_replace({value}, '{_KEYS}', '', 'g')"
        pattern = _pattern(words, self.keys is not None)
        return f"regexp_matches({value}, {literal(pattern)}, 'i')"


def _pattern(words: str, is_json: bool) -> str:
    """The words as a card shows them: with any white space, and JSON's escapes at any depth."""

    def spelled(found: re.Match[str]) -> str:
        if (text := found[0]).isspace():
            is_optional = words[: found.start()].endswith((":", ","))
            return r"(?:\s|\\+[nrt])" + "+*"[is_optional] if is_json else r"\s+"
        own = text if text == '"' or not text.isascii() else f"\\{text}"
        if not is_json or (text.isascii() and text not in '"\\'):
            return own
        if text.isascii():
            return rf"\\*{own}"
        cases = dict.fromkeys(json.dumps(each)[1:-1] for each in (text.lower(), text.upper()))
        return f"(?:{'|'.join([text, *cases])})".replace("\\", r"\\+")

    return re.sub(r'\s+|[][\\"().*+?^$|{}]|[^\x00-\x7f]', spelled, words)


def _keys_of(kind: pa.DataType) -> frozenset[str]:
    if pa.types.is_struct(kind):
        return frozenset(map(str.lower, kind.names)).union(*(_keys_of(f.type) for f in kind))
    return _keys_of(kind.value_type) if is_list(kind) else frozenset()


def searched_columns(scope: Scope) -> dict[str, Searched]:
    found = {}
    for dataset in (scope.datasets[name] for name in scope.names):
        for column in dataset.all_columns:
            is_file = column.name in dataset.homes and column.kind in ("text", "chat")
            if column.kind in ("image", "image?") or not _has_text(column.type):
                continue
            keys = _keys_of(column.type) if pa.types.is_nested(column.type) else None
            if column.payload or is_file:
                found[column.name] = Searched(column.name, None, keys)
            elif "VARCHAR" in str(scope.types.get(column.sql_name)) and column.name not in found:
                found[column.name] = Searched(column.name, spelled(column.sql_name), keys)
    return found


def condition_of(scope: Scope, ask: Search) -> str:
    """The whole search as SQL, for `catalog query`."""
    return " OR ".join(column.having(ask.find) for column in _wanted(scope, ask))


def search(session: Session, ask: Search) -> Messages:
    with opened(session, ask) as scope:
        columns = _wanted(scope, ask)
        shards = records.filled_shards(scope.connection, *(scope.datasets[n] for n in scope.names))
    found, hits, reported = 0, list[int](), 0.0
    yield {"total": sum(shard.rows for shard in shards), "searched": 0, "hits": []}
    for searched, some, problem in _hits(session, ask, columns, shards):
        hits += some[: MOST_HITS + 1 - found].tolist()
        found += len(some)
        if problem:
            yield {"skipped": [problem]}
        if found > MOST_HITS:
            yield {"hits": list(map(str, hits[:-1])), "searched": searched, "isCut": True}
            return
        if time.monotonic() > reported + _REPORT_SECONDS:
            yield {"hits": list(map(str, hits)), "searched": searched}
            hits, reported = [], time.monotonic()
    yield {"hits": list(map(str, hits)), "searched": sum(shard.rows for shard in shards)}


def _wanted(scope: Scope, ask: Search) -> list[Searched]:
    columns = [c for name, c in searched_columns(scope).items() if ask.within in ("", name)]
    if not columns:
        raise UsageError(
            f"These rows have no column of text{f' named {ask.within!r}' * bool(ask.within)}."
        )
    return columns


def _hits(
    session: Session, ask: Search, columns: list[Searched], shards: list[Shard]
) -> Iterator[tuple[int, Ints, str]]:
    """Again and again: the rows passed so far, more hits, and why a shard could not be read."""
    in_catalog = " OR ".join(c.having(ask.find) for c in columns if c.indexed) or "false"
    matcher = _Matcher([c for c in columns if not c.indexed], ask.find, shards)
    passed = 0
    for some in _in_groups(shards):
        with opened(session, replace(ask, hits=None)) as scope:
            ids = [shard.id for shard in some]
            near = f"sample_id BETWEEN {min(ids) << 32} AND {(max(ids) << 32) + ROW_MASK}"
            rows = scope.rows(near, f"shard_id IN ({', '.join(map(str, ids))})")
            sql = f"SELECT sample_id, coalesce({in_catalog}, false) AS is_hit {rows}"
            table = scope.connection.sql(sql).to_arrow_table()
        candidates, firsts = np.unique(table["sample_id"].to_numpy(), return_index=True)
        is_hit = table["is_hit"].to_numpy()[firsts]
        for shard in some:
            own = slice(*candidates.searchsorted([shard.id << 32, shard.id + 1 << 32]))
            yield passed, candidates[own][is_hit[own]], ""
            try:
                for row, hits in matcher.hits(shard, candidates[own][~is_hit[own]]):
                    yield passed + row, hits, ""
            except ShardcatError as error:
                raise_if_machine(error, shard.path)
                yield passed, candidates[:0], str(error)
            passed += shard.rows


class _Matcher:
    """It runs the condition of `condition_of`, on the values that `payload()` would give."""

    def __init__(self, columns: Sequence[Searched], words: str, shards: list[Shard]) -> None:
        self._types = payload_types(shards, " ".join(literal(c.name) for c in columns))
        self._names = [column.name for column in columns if column.name in self._types]
        each = [
            c.having(words, quoted(f"@{self._names.index(c.name)}"))
            for c in columns
            if c.name in self._types
        ]
        self._evaluate = Evaluator(sealed(), f"coalesce({' OR '.join(each) or 'false'}, false)", [])

    def hits(self, shard: Shard, among: Ints) -> Iterator[tuple[int, Ints]]:
        """For each batch: its last row, and its hits."""
        names = [column.name for column in shard.dataset.columns if column.name in self._names]
        for batch in shard.batches(names, _ROWS_AT_ONCE) if names and len(among) else ():
            ids = batch["sample_id"].to_numpy()
            is_wanted = among.take(among.searchsorted(ids), mode="clip") == ids
            values = {"sample_id": batch["sample_id"]}
            for at, name in enumerate(self._names):
                stored = batch[name] if name in names else pa.nulls(len(batch))
                values[f"@{at}"] = as_payload(stored, self._types[name], name)
            if is_wanted.any():
                is_wanted &= self._evaluate(pa.record_batch(values)).to_numpy()
            yield int(ids[-1] & ROW_MASK), ids[is_wanted]


def _in_groups(shards: list[Shard]) -> Iterator[list[Shard]]:
    """Opening the catalog takes longer than reading a small shard."""
    group, rows = [], 0
    for shard in shards:
        group.append(shard)
        if (rows := rows + shard.rows) >= _CANDIDATES_AT_ONCE or shard is shards[-1]:
            yield group
            group, rows = [], 0


def _has_text(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        is_file = set(kind.names) == {"bytes", "path"}
        return not is_file and any(_has_text(field.type) for field in kind)
    return _has_text(kind.value_type) if is_list(kind) else is_text(kind) or kind == JSON
