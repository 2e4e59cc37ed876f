"""The one read path: a batch of locations in, columns out."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from loaders import formats
from loaders.arrays.columns import Columns, Found, Ints, Places, copied, groups, merge
from loaders.arrays.from_json import typed, typed_by_content
from loaders.arrays.names import row_name
from loaders.errors import RowError, reason
from loaders.formats.base import MappedFormat, RecordFormat, transposed
from loaders.manifest.file import Locations
from loaders.manifest.header import ColumnInfo, DatasetInfo
from loaders.media.images import Decoder
from loaders.media.sniff import are_images
from loaders.read.local import Context, SpanSource, TableSource
from loaders.read.remote import RemoteSpans

_FEWEST_TOGETHER = 8  # For fewer records, numpy's fixed costs outweigh a loop's.


@dataclass
class _Route:
    """How to read the wanted columns from the files of one dataset, part, format and access."""

    columns: list[ColumnInfo]
    source: TableSource | SpanSource | RemoteSpans
    parser: RecordFormat | None
    mapped: MappedFormat | None
    """The parser, if it can work where the records lie."""
    unscanned: bool
    taken: set[str]
    """Names that the dataset's known columns have."""
    fields: frozenset[str] | None


class ShardReader:
    """Reads the same columns, batch after batch. `names` of None is all of them.

    Safe to share between threads, but not across a fork.
    """

    def __init__(
        self,
        context: Context,
        datasets: Sequence[DatasetInfo],
        dataset_codes: Ints,
        names: Sequence[str] | None,
        decoder: Decoder,
    ) -> None:
        """`dataset_codes` gives each shard's place in `datasets`, or -1 if it is never read."""
        self._context, self._decoder = context, decoder
        self._routes: list[_Route] = []
        self._parts: list[tuple[Ints, Ints | int]] = []
        """For each part: each shard's file, and its route or the one that all shards share."""
        self._routes_by_shard: list[Ints] = []
        wanted = [_wanted(dataset, names) for dataset in datasets]
        table = context.files.table
        kinds = table["format"].combine_chunks().dictionary_encode()
        access = (
            kinds.indices.to_numpy().astype(np.int64) * 4
            + context.files.remote * 2
            + context.files.cached
        )
        for part in dict.fromkeys(part for by_part in wanted for part in by_part):
            files = context.files.of_part(part)
            routes = np.full(len(files), -1)
            keys = np.where(
                (files < 0) | (dataset_codes < 0), -1, dataset_codes << 16 | access[files]
            )
            for key, shards in groups(keys):
                if key >= 0 and (columns := wanted[key >> 16].get(part)) is not None:
                    name = kinds.dictionary[(key & 0xFFFF) // 4].as_py()
                    dataset = datasets[key >> 16]
                    everything = names is None and dataset.unscanned and not part
                    routes[shards] = len(self._routes)
                    self._add_route(
                        dataset, part, columns, name, bool(key & 1), bool(key & 2), everything
                    )
            self._routes_by_shard.append(routes)
            used = np.unique(routes[dataset_codes >= 0])
            self._parts.append((files, int(used[0]) if len(used) == 1 else routes))

    def _add_route(
        self,
        dataset: DatasetInfo,
        part: str,
        columns: list[ColumnInfo],
        format_name: str,
        cached: bool,
        remote: bool,
        everything: bool,
    ) -> None:
        module = formats.get(format_name)
        parser = module if isinstance(module, RecordFormat) else None
        fields = None if everything else [column.field for column in columns]
        source: TableSource | SpanSource | RemoteSpans
        if parser and not cached:
            source = (RemoteSpans if remote else SpanSource)(self._context)
        else:
            every = not dataset.unscanned and len(columns) == sum(
                c.part == part for c in dataset.columns
            )
            whole = bool(parser) or every
            source = TableSource(self._context, ["record"] if parser else fields, whole, cached)
        taken = {column.name for column in dataset.columns}
        wanted = None if fields is None else frozenset(fields)
        unscanned = dataset.unscanned and not part
        in_place = isinstance(source, SpanSource)
        mapped = module if in_place and isinstance(module, MappedFormat) else None
        self._routes.append(_Route(columns, source, parser, mapped, unscanned, taken, wanted))

    def cached_files(self) -> Iterator[tuple[Ints, float]]:
        """For each route through the cache: each shard's file or -1, and the share of it read."""
        cached = self._context.files.cached
        for (files, _), routes in zip(self._parts, self._routes_by_shard, strict=True):
            for code in np.unique(routes[(routes >= 0) & cached[files]]).tolist():
                route = self._routes[code]
                whole = route.parser or route.unscanned
                yield (
                    np.where(routes == code, files, -1),
                    1.0 if whole else sum(c.share for c in route.columns),
                )

    def read(self, at: Locations) -> Columns:
        """The wanted columns that any of these rows has. A bad row raises RowError, by name."""
        return {name: copied(c) for name, c in self._merged(at, self._read_named).items()}

    def find(self, at: Locations) -> dict[str, Found]:
        """`read`, with some copying left for later. Its errors, then or now, name no row."""
        return self._merged(at, self._find)

    def _merged(
        self, at: Locations, read: Callable[[_Route, Ints, Locations], Mapping[str, Found]]
    ) -> dict[str, Found]:
        found: dict[str, list[tuple[Places, Found]]] = defaultdict(list)
        for files, routes in self._parts:
            chosen = (
                [(routes, slice(None))] if isinstance(routes, int) else groups(routes[at.shards])
            )
            for code, places in chosen:
                if code >= 0:
                    some = at[places]
                    columns = read(self._routes[code], files[some.shards], some)
                    for name, column in columns.items():
                        found[name].append((places, column))
        return {name: merge(len(at), parts) for name, parts in found.items()}

    def _read_named(self, route: _Route, files: Ints, at: Locations) -> Columns:
        try:
            return {name: copied(c) for name, c in self._find(route, files, at).items()}
        except (RowError, ValueError, OverflowError) as error:
            if len(at) == 1:
                where = self._context.files.entry(int(files[0])).where(int(at.rows[0]))
                raise RowError(
                    f"{where} (sample_id {at.ids[0]}) cannot be read: "
                    f"{reason(error)}. Repair it, or leave it out of the manifest."
                ) from error
            failure = error
        for place in range(len(at)):
            self._read_named(route, files[place : place + 1], at[place : place + 1])
        raise RowError(f"A batch cannot be read: {reason(failure)}.") from failure

    def _find(self, route: _Route, files: Ints, at: Locations) -> dict[str, Found]:
        stored = self._fetch(route, files, at)
        columns = route.columns
        if route.fields is None:
            known = {column.field for column in columns}
            taken = set(route.taken)
            for name in stored:
                if name not in known:
                    columns = [*columns, ColumnInfo(row_name(name, taken), "", name)]
                    taken.add(columns[-1].name)
        result = {}
        for column in columns:
            values: Any = stored[column.field] if column.field in stored else [None] * len(at)
            unseen = route.unscanned or column.kind == "image?"
            if unseen or column.kind == "image":
                values = copied(values)
            if column.kind == "image" or (
                unseen and isinstance(values, list) and are_images(values)
            ):
                values = self._decoder.decode(values, partial(self._folder, files))
            elif route.parser and route.unscanned:
                values = typed_by_content(values)
            elif route.parser:
                values = typed(values, column.kind, column.dtype)
            result[column.name] = values
        return result

    def _fetch(self, route: _Route, files: Ints, at: Locations) -> Mapping[str, Found]:
        records: Any
        if (columns := self._fetch_in_place(route, files, at)) is not None:
            return columns
        if not isinstance(route.source, TableSource):
            records = route.source.read(files, at)
        else:
            stored = route.source.read(files, at.rows)
            if route.parser is None:
                return stored
            records = copied(stored["record"])
        assert route.parser is not None
        entry, parse, fields = self._context.files.entry, route.parser.parse, route.fields
        pairs = zip(records, files.tolist(), strict=True)
        rows = [parse(record, fields, entry(index).file) for record, index in pairs]
        return dict(transposed(rows, fields))

    def _fetch_in_place(self, route: _Route, files: Ints, at: Locations) -> Columns | None:
        """Records parsed together in their maps. A decoder reads its images straight from there."""
        if route.mapped is None or route.fields is None or len(at) < _FEWEST_TOGETHER:
            return None
        assert isinstance(route.source, SpanSource)
        if (spans := route.source.mapped(files, at)) is None:
            return None
        images = [column.field for column in route.columns if column.kind == "image"]
        file = self._context.files.entry(int(files[0])).file
        views = images if self._decoder.takes_views else ()
        return route.mapped.parse_mapped(*spans, route.fields, file, views)

    def _folder(self, files: Ints, place: int) -> str:
        return os.path.dirname(self._context.files.entry(int(files[place])).file.path)


def _wanted(dataset: DatasetInfo, names: Sequence[str] | None) -> dict[str, list[ColumnInfo]]:
    """The dataset's columns among `names`, by part."""
    by_part: dict[str, list[ColumnInfo]] = defaultdict(list)
    for column in dataset.columns:
        if names is None or column.name in names:
            by_part[column.part].append(column)
    if dataset.unscanned:
        known = {column.name for column in dataset.columns}
        extra = [ColumnInfo(name, "", name) for name in names or () if name not in known]
        if extra or names is None:
            by_part[""].extend(extra)
    return dict(by_part)
