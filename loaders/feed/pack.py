"""Join token lists into packed sequences, with what keeps them apart in attention and loss."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loaders.arrays.columns import Array, Columns, Ints, holds
from loaders.errors import ShardcatError
from loaders.order.rules import Pack
from loaders.order.token_stream import Documents

IGNORED = -100


def pack(
    lists: Sequence[Any],
    documents: Documents,
    rule: Pack,
    ids: Ints,
    replaced: Array,
    where: Callable[[int], str],
) -> Columns:
    """A segment is a document's part of one sequence, or a run of padding.

    `position_ids` restart and `cu_seqlens` has a boundary at each. `labels` are the tokens,
    unshifted, but for padding and each segment's first. A replaced row's place is padding.
    """
    lengths, size = documents.lengths, documents.sequences * rule.length
    pieces = []
    for at, (tokens, length) in enumerate(zip(lists, lengths.tolist(), strict=True)):
        if not isinstance(tokens, np.ndarray) or tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise ShardcatError(
                f"Pack needs a list of integers in {rule.column!r}, and {where(at)} has none."
            )
        if len(tokens) != length and not replaced[at]:
            raise ShardcatError(
                f"{where(at)} has {len(tokens):,} tokens in {rule.column!r}, but the manifest "
                f"planned for {length:,}. Make the manifest with that column's length as `tokens`."
            )
        pieces.append(np.zeros(length, tokens.dtype) if replaced[at] else tokens)
    stream = np.concatenate(pieces)[documents.skip :][:size]
    tokens = np.zeros(size, stream.dtype if holds(stream.dtype, rule.pad_id) else np.int64)
    tokens[: len(stream)] = stream

    ends = np.minimum(np.cumsum(lengths) - documents.skip, size)
    bounds = np.union1d(ends, np.arange(0, size + 1, rule.length))
    starts, spans = bounds[:-1], np.diff(bounds)
    owners = ends.searchsorted(starts, "right")
    is_real = ~np.append(replaced, True)[owners]
    labels = tokens.astype(np.int64)
    if not is_real.all():
        padding = np.repeat(~is_real, spans)
        tokens[padding], labels[padding] = rule.pad_id, IGNORED
    labels[starts] = IGNORED
    rows = starts[is_real].searchsorted(np.arange(1, documents.sequences) * rule.length)
    return {
        rule.column: tokens.reshape(-1, rule.length),
        "labels": labels.reshape(-1, rule.length),
        "position_ids": (np.arange(size) - np.repeat(starts, spans)).reshape(-1, rule.length),
        "cu_seqlens": bounds.astype(np.int32),
        "sample_id": [some.tolist() for some in np.split(ids[owners[is_real]], rows)],
    }


def as_sequences(batch: dict[str, Any]) -> list[dict[str, Any]]:
    """A packed batch as rows for a collate function, each with its own `cu_seqlens`."""
    bounds, length = batch["cu_seqlens"], batch["labels"].shape[1]
    return [
        {name: values[at] for name, values in batch.items() if name != "cu_seqlens"}
        | {
            "cu_seqlens": bounds[(bounds >= at * length) & (bounds <= (at + 1) * length)]
            - at * length
        }
        for at in range(len(batch["labels"]))
    ]
