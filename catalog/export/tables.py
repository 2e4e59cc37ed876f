"""Rows as Parquet or Arrow, under one schema for all files."""

import json
from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from catalog.db.types import index_type
from catalog.export.changes import SPELLED, Changes, to_json
from catalog.export.irregular import Forms
from catalog.export.rows import Rows, referenced
from loaders.arrays.columns import BFLOAT16, Column, Columns, as_list, is_list, without_bfloat16
from loaders.arrays.json_text import JSON
from loaders.arrays.parsed import to_arrow
from loaders.arrays.widen import MARKERS, TEXT, is_missing, is_scalar, widened
from loaders.errors import ShardcatError, listed, reason
from loaders.manifest.header import ColumnInfo
from loaders.progress import log
from loaders.read.references import split_names

_FILE, _FILES = pa.binary(), pa.list_(pa.binary())


def export_schema(rows: Rows, find_forms: Callable[[pa.Schema], Forms]) -> pa.Schema:
    """The types that the catalog found, but for the columns that need another form.

    A sample of rows fills in for columns that the catalog has not seen.
    """
    manifest = rows.reader.manifest
    sample = rows.sample()
    known = [column for dataset in manifest.header.datasets for column in dataset.columns]
    fields, images, spelled = {}, [], list[str]()
    for name, column in sample.items():
        if name in rows.refs:
            fields[name] = _reference_type(rows, name, referenced(column), spelled)
            continue
        infos = [info for info in known if info.name == name]
        kinds = [
            _known_type(info) for info in infos if info.payload or name not in manifest.carried
        ]
        if name in manifest.carried:
            kinds.append(index_type(manifest.schema.field(name).type) or TEXT)
        fields[name] = _type(name, kinds, as_list(column), spelled)
        if pa.types.is_struct(fields[name]) and any(info.kind == "image" for info in infos):
            images.append(name)
    forms = find_forms(pa.schema(fields))
    fields = {name: _reformed(name, kind, forms, rows.refs) for name, kind in fields.items()}
    spelled += [name for name, form in forms.items() if form == "json"]
    if spelled:
        log.warning(
            "No one type holds %s, so what is not text is written as JSON. The dataset's rows "
            "differ there in keys or types. --as jsonl keeps them as they are.",
            listed(spelled),
        )
    features = {"info": {"features": {name: {"_type": "Image"} for name in images}}}
    return pa.schema(fields, {"huggingface": json.dumps(features)} if images else None)


def _known_type(column: ColumnInfo) -> pa.DataType:
    return TEXT if column.arrow_type == JSON else column.arrow_type


def _reformed(name: str, kind: pa.DataType, forms: Forms, refs: Container[str]) -> pa.DataType:
    if name in forms:
        return pa.string() if forms[name] == "json" else _FILES
    if name not in refs or pa.types.is_null(kind):
        return kind
    if is_list(kind):
        return pa.list_(_reformed(name, kind.value_type, forms, refs))
    return pa.struct({f.name: _reformed(f"{name}.{f.name}", f.type, forms, ()) for f in kind})


def _type(
    name: str, kinds: list[pa.DataType], sample: list[Any], spelled: list[str]
) -> pa.DataType:
    """One that holds all `kinds` and the sample. If only text does, `spelled` gains the name."""
    if set(map(_usual, kinds)) - {pa.null()} == {_FILE, _FILES}:
        return _FILES
    values = [value for value in sample if value is not None]
    kind = _sampled_type(values) if all(map(pa.types.is_null, kinds)) else pa.null()
    for other in kinds:
        kind = widened(kind, other, False)
    misfits: list[Any] = []
    for value in values:
        _fitted(value, _usual(kind), misfits)
    if misfits:
        spelled.append(name)
    return _usual(TEXT if misfits else kind)


def _reference_type(
    rows: Rows, ref: str, sample: list[dict[str, Any]], spelled: list[str]
) -> pa.DataType:
    """A struct of the referenced rows' columns, or a list of those."""
    manifest = rows.reader.manifest
    codes = np.unique(manifest.dataset_codes[manifest.shards["referenced"].to_numpy() > 0])
    known = [column for code in codes for column in manifest.header.datasets[code].columns]
    names = split_names(rows.columns, rows.refs)[1][ref] or [
        *(column.name for column in known),
        *(name for row in sample for name in row),
    ]
    fields = {}
    for name in dict.fromkeys(names):
        kinds = [_known_type(column) for column in known if column.name == name]
        kinds += [pa.int64()] if name == "sample_id" else []
        fields[name] = _type(f"{ref}.{name}", kinds, [row.get(name) for row in sample], spelled)
    kind = pa.struct(fields) if fields else pa.null()
    return pa.list_(kind) if fields and is_list(manifest.schema.field(ref).type) else kind


def _sampled_type(values: list[Any]) -> pa.DataType:
    """Objects become text, since a sample cannot show all the keys that they may have."""
    kind = index_type(to_arrow(list(map(without_bfloat16, values))).type) or TEXT
    item = _innermost(kind)
    vague = pa.types.is_struct(item) or pa.types.is_null(item)
    return TEXT if vague or any(isinstance(value, dict) for value in values) else kind


def _innermost(kind: pa.DataType) -> pa.DataType:
    return _innermost(kind.value_type) if is_list(kind) else kind


def _usual(kind: pa.DataType) -> pa.DataType:
    """With 32-bit offsets, which every reader takes. Batches are far below their 2 GB."""
    if is_list(kind):
        return pa.list_(_usual(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _usual(field.type) for field in kind})
    return {TEXT: pa.string(), pa.large_binary(): pa.binary()}.get(kind, kind)


def write_table(
    batches: Iterable[Columns],
    schema: pa.Schema,
    refs: Container[str],
    kind: str,
    target: Path,
    changes: Changes,
) -> None:
    import pyarrow.parquet as pq

    with pa.OSFile(str(target), "wb") as sink:
        if kind == "parquet":
            writer = pq.ParquetWriter(sink, schema, compression="zstd", write_page_checksum=True)
        else:
            writer = pa.ipc.new_file(sink, schema)
        with writer:
            for columns in batches:
                count = len(next(iter(columns.values())))
                arrays = _arrays(columns, count, list(schema), refs, changes)
                writer.write(pa.RecordBatch.from_arrays(arrays, schema=schema))


def _arrays(
    columns: Columns, count: int, fields: list[pa.Field], refs: Container[str], changes: Changes
) -> list[pa.Array]:
    if late := columns.keys() - {field.name for field in fields}:
        raise ShardcatError(
            f"Only some shards have {listed(sorted(late))}, and none was scanned. "
            "Export --as jsonl or --as mirror, or build without --sidecars-only."
        )
    return [
        (_references if f.name in refs else _array)(columns.get(f.name, [None] * count), f, changes)
        for f in fields
    ]


def _references(column: Column, field: pa.Field, changes: Changes) -> pa.Array:
    if pa.types.is_null(field.type):
        return pa.nulls(len(column))
    many = is_list(field.type)
    rows = referenced(column) if many else [row or {} for row in column]
    names = dict.fromkeys(name for row in rows for name in row)
    columns: Columns = {name: [row.get(name) for row in rows] for name in names}
    fields = list(_innermost(field.type))
    arrays = _arrays(columns, len(rows), fields, (), changes)
    if not many:
        absent = pa.array([row is None for row in column])
        return pa.StructArray.from_arrays(arrays, fields=fields, mask=absent)
    offsets = pa.array(np.cumsum([0, *map(len, column)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(arrays, fields=fields))


def _array(column: Column, field: pa.Field, changes: Changes) -> pa.Array:
    try:
        if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype != BFLOAT16:
            return pa.array(column).cast(field.type)
        values = as_list(column)
        if field.type == pa.string() and set(map(type, values)) - {str, type(None)}:
            values = [_fitted(value, field.type, []) for value in values]
        elif np.ndarray in set(map(type, values)):
            if _are_like_vectors([value for value in values if value is not None]):
                return pa.array(values).cast(field.type)
            values = list(map(_listed, values))
        elif field.type == _FILES:
            values = [[v] if isinstance(v, bytes) else v for v in values]
        elif pa.types.is_struct(field.type) and bytes in set(map(type, values)):
            values = [{"bytes": v} if isinstance(v, bytes) else v for v in values]
        try:
            array = pa.array(values, field.type)
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            misfits: list[Any] = []
            values = [_fitted(value, field.type, misfits) for value in values]
            array = pa.array(values, field.type)
            changes[SPELLED, field.name] += len(misfits)
        # Told to make integers, pyarrow cuts 0.4 to 0 without a word.
        if pa.types.is_integer(_innermost(field.type)) and array.to_pylist() != values:
            raise ValueError("it holds fractions")
        return array
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise ShardcatError(
            f"The column {field.name!r} does not fit {field.type}: {reason(error)}. "
            "Export --as jsonl, mirror or webdataset, or one dataset at a time."
        ) from error


def _fitted(value: Any, kind: pa.DataType, misfits: list[Any]) -> Any:
    """The value with JSON wherever `kind` has text and it has none. `misfits` gains those parts."""
    if kind == pa.string():
        if is_missing(value):
            return None
        if not isinstance(value, str):
            misfits.append(value)
            return to_json(value)
    elif isinstance(value, dict) and pa.types.is_struct(kind):
        return {f.name: _fitted(value.get(f.name), f.type, misfits) for f in kind}
    elif isinstance(value, list) and is_list(kind):
        return [_fitted(item, kind.value_type, misfits) for item in value]
    elif isinstance(value, str):
        return None if value in MARKERS and is_scalar(kind) else value
    elif isinstance(value, dict) and not value:  # A scan takes `{}` for a null.
        return None
    return value


def _are_like_vectors(values: list[Any]) -> bool:
    """Whether Arrow can take them whole, which is much quicker than number by number."""
    forms = {(v.ndim, v.dtype) if isinstance(v, np.ndarray) else None for v in values}
    form = forms.pop()
    return not forms and form is not None and form[0] == 1 and form[1].kind in "iuf"


def _listed(value: Any) -> Any:
    return without_bfloat16(value).tolist() if isinstance(value, np.ndarray) else value
