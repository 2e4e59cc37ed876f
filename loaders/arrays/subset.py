"""Some rows of record batches, as batches that hold no bytes of the other rows."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from loaders.arrays.columns import Ints, is_list

_SMALL_BYTES = 1 << 20
_PLAIN = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def taken(batch: pa.RecordBatch, rows: Ints) -> pa.RecordBatch:
    """`rows` are sorted and distinct."""
    if len(rows) == batch.num_rows or not batch.num_columns:
        return batch.slice(0, len(rows))
    columns = [_taken(column, rows) for column in batch.columns]
    fields = (f.with_type(column.type) for f, column in zip(batch.schema, columns, strict=True))
    return pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields, batch.schema.metadata))


def taken_as_is(batch: pa.RecordBatch, rows: Ints) -> pa.RecordBatch:
    """With repeats, and in the same types. Arrow cannot take from some, such as string views."""
    try:
        return batch.take(rows)
    except pa.ArrowNotImplementedError:
        columns = [
            column.cast(without_views(column.type)).take(rows).cast(column.type)
            for column in batch.columns
        ]
        return pa.RecordBatch.from_arrays(columns, schema=batch.schema)


def without_views(kind: pa.DataType) -> pa.DataType:
    """A type for the same values that has no string or binary views."""
    if "_view" not in str(kind):
        return kind

    def plain(field: pa.Field) -> pa.Field:
        return field.with_type(without_views(field.type))

    if pa.types.is_struct(kind):
        return pa.struct(map(plain, kind))
    if pa.types.is_map(kind):
        return pa.map_(plain(kind.key_field), plain(kind.item_field))
    if is_list(kind):
        return pa.large_list(plain(kind.value_field))
    return _PLAIN.get(kind, kind)


def _taken(column: pa.Array, rows: Ints) -> pa.Array:
    if column.type in _PLAIN:
        column = column.cast(_PLAIN[column.type])
    try:
        some = column.take(rows)
    except pa.ArrowNotImplementedError:
        return pa.concat_arrays([column.slice(row, 1) for row in rows.tolist()])
    if pa.types.is_dictionary(some.type):
        codes = some.indices.dictionary_encode()
        values = some.dictionary.take(codes.dictionary)
        return pa.DictionaryArray.from_arrays(codes.indices.cast(some.type.index_type), values)
    return some


def coalesced(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """The same rows, with small neighbours joined. Each batch costs a header, and time to open."""
    held: list[pa.RecordBatch] = []
    size = 0
    for batch in filter(len, batches):
        more = batch.get_total_buffer_size()
        if held and (size + more > _SMALL_BYTES or not batch.schema.equals(held[0].schema, True)):
            yield from _joined(held)
            held, size = [], 0
        held.append(batch)
        size += more
    yield from _joined(held)


def _joined(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    if len(batches) < 2 or not batches[0].num_columns:
        return batches
    try:
        return [pa.concat_batches(batches)]
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # Dictionaries that do not unite.
        return batches
