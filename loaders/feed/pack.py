"""Lay tokens out as packed sequences, with what keeps documents apart in attention and loss."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from loaders.arrays.columns import IGNORED, Array, Ints, wide_enough
from loaders.collate import to_tensor
from loaders.order.batching.pack import Pack
from loaders.order.batching.segments import Segments, merged, segments_of
from loaders.order.seams import Documents

FLASH_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
"""What flash attention reads in a Hugging Face model."""

_LONG_SEGMENT = 256  # From this mean size on, a copy for each segment beats arithmetic on all.


def pack(
    streams: Mapping[str, Array],
    documents: Documents,
    rule: Pack,
    ids: Ints,
    others: Mapping[str, list[Any]],
    replaced: Array | None,
) -> dict[str, Any]:
    """The batch that `Pack` describes. A row that is `replaced` becomes padding.

    `streams` have what is taken of each row, end to end, and may become the batch's own memory.
    `ids` and `others` have a value for each row.
    """
    shape, size = (documents.sequences, rule.length), documents.sequences * rule.length
    stream = streams[rule.column]
    parts = segments = segments_of(documents, rule.length, replaced)
    is_full = len(stream) == size and replaced is None
    gaps = [] if is_full else np.flatnonzero(parts.rows < 0).tolist()

    def laid_out(stream: Array, fill: float, dtype: Any, copy: bool = False) -> Array:
        if is_full:
            return stream.astype(dtype, copy=copy)
        values, first = np.empty(size, dtype), 0
        for row, count in zip(values.reshape(shape), documents.filled.tolist(), strict=True):
            row[:count] = stream[first : (first := first + count)]
        for gap in gaps:
            values[parts.bounds[gap] : parts.bounds[gap + 1]] = fill
        return values

    tokens = laid_out(stream, rule.pad_id, _id_type(stream.dtype, rule.pad_id))
    if rule.eos_id is not None:
        is_end = laid_out(stream == rule.eos_id, False, bool)
        bounds = merged(parts.bounds, np.flatnonzero(is_end) + 1)
        segments = Segments(bounds, parts.rows[parts.bounds.searchsorted(bounds[1:]) - 1])
    bounds = segments.bounds
    sizes = bounds[1:] - bounds[:-1]
    labels = laid_out(streams.get("labels", stream), IGNORED, np.int64, copy=True)
    labels[bounds[:-1]] = IGNORED
    per_token = {
        rule.column: tokens,
        "labels": labels,
        "position_ids": _positions(bounds, sizes, rule.length),
        "seq_idx": np.arange(len(sizes), dtype=np.int32).repeat(sizes),
    }
    for name, fill in (rule.also or {}).items():
        if name != "labels":
            per_token[name] = laid_out(streams[name], fill, wide_enough(streams[name].dtype, fill))

    batch: dict[str, Any] = {n: to_tensor(values.reshape(shape)) for n, values in per_token.items()}
    batch["cu_seqlens"] = to_tensor(bounds.astype(np.int32))
    if rule.column == "input_ids":
        longest, (for_q, for_k) = int(sizes.max()), (bounds.astype(np.int32) for _ in "qk")
        flash = to_tensor(for_q), to_tensor(for_k), longest, longest
        batch.update(zip(FLASH_KEYS, flash, strict=True))
    # With a cache, a Hugging Face model does not look for documents in `position_ids`.
    batch["use_cache"] = False
    batch["segment_sample_id"] = to_tensor(np.where(segments.rows < 0, -1, ids[segments.rows]))

    rows, starts = parts.rows, parts.bounds[:-1]
    if gaps:
        rows, starts = rows[rows >= 0], starts[rows >= 0]
    cuts, chosen = starts.searchsorted(np.arange(0, size + 1, rule.length)).tolist(), rows.tolist()
    for name, column in {"sample_id": ids.tolist(), **others}.items():
        values = list(map(column.__getitem__, chosen))
        batch[name] = [values[span] for span in map(slice, cuts, cuts[1:])]
    return batch


def _positions(bounds: Ints, sizes: Ints, length: int) -> Ints:
    if bounds[-1] >= _LONG_SEGMENT * len(sizes):
        counting = _counting(length)
        return np.concatenate([counting[:count] for count in sizes.tolist()])
    starts = bounds[:-1].repeat(sizes)
    return np.subtract(_counting(len(starts)), starts, out=starts)


@lru_cache(8)
def _counting(size: int) -> Ints:
    return np.arange(size)


@lru_cache
def _id_type(stored: np.dtype[Any], pad_id: int) -> np.dtype[Any]:
    return wide_enough(stored, pad_id, are_ids=True)


def as_sequences(batch: dict[str, Any]) -> list[dict[str, Any]]:
    """A packed batch as rows for a collate function. Each counts its own segments from 0."""
    bounds, length = batch["cu_seqlens"], batch["labels"].shape[1]
    firsts = [*batch["seq_idx"][:, 0].tolist(), len(bounds) - 1]
    of_batch = "cu_seqlens", "segment_sample_id", "use_cache", *FLASH_KEYS
    return [
        {name: values[at] for name, values in batch.items() if name not in of_batch}
        | {
            "seq_idx": batch["seq_idx"][at] - first,
            "cu_seqlens": bounds[first : end + 1] - at * length,
            "segment_sample_id": batch["segment_sample_id"][first:end],
        }
        for at, (first, end) in enumerate(pairwise(firsts))
    ]
