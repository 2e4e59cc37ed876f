"""Join token lists into packed sequences, with what keeps them apart in attention and loss."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from loaders.arrays.columns import Array, Columns, Ints, wide_enough
from loaders.errors import ShardcatError
from loaders.order.rules import Pack
from loaders.order.token_stream import Documents

IGNORED = -100
FLASH_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
"""What flash attention reads in a Hugging Face model."""


def pack(
    lists: Mapping[str, Sequence[Any]],
    documents: Documents,
    rule: Pack,
    ids: Ints,
    replaced: Array,
    where: Callable[[int], str],
) -> Columns:
    """A segment is a document's part of one sequence, or a run of padding.

    `position_ids` restart and `cu_seqlens` has a boundary at each. `labels` are the stored ones or
    the tokens, unshifted, but for padding and each segment's first. A replaced row is padding.
    """
    lengths, size = documents.lengths, documents.sequences * rule.length
    pieces = []
    for at, (tokens, length) in enumerate(zip(lists[rule.column], lengths.tolist(), strict=True)):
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
    gaps, is_gap = np.zeros(0, np.int64), replaced
    if (counts := documents.rows_in_each) is not None:
        # The padding after each sequence's rows counts as one more row.
        lengths, after = np.minimum(lengths, rule.length), np.cumsum(counts)
        gaps = rule.length - np.add.reduceat(lengths, after - counts)
        lengths, ids, is_gap = (
            np.insert(each, after, gap) for each, gap in ((lengths, gaps), (ids, 0), (replaced, 1))
        )

    def joined(parts: list[Array], fill: float, are_ids: bool = False) -> Array:
        if counts is not None:
            parts = [part[: rule.length] for part in parts]
            for at, gap in zip(after[::-1].tolist(), gaps[::-1].tolist(), strict=True):
                parts.insert(at, np.zeros(gap, parts[0].dtype))
        stream = np.concatenate(parts)[documents.skip :][:size]
        values = np.zeros(size, wide_enough(stream.dtype, fill, are_ids))
        values[: len(stream)] = stream
        return values

    tokens = joined(pieces, rule.pad_id, are_ids=True)
    ends = np.minimum(np.cumsum(lengths) - documents.skip, size)
    bounds = edges = np.union1d(ends, np.arange(0, size + 1, rule.length))
    starts, owners = edges[:-1], ends.searchsorted(edges[:-1], "right")
    is_real = ~np.append(is_gap, True)[owners]
    padding = slice(0) if is_real.all() else np.repeat(~is_real, np.diff(edges))
    if rule.eos_id is not None:
        (is_end := tokens == rule.eos_id)[padding] = False
        bounds = np.union1d(edges, np.flatnonzero(is_end) + 1)
    others = {
        name: joined(_beside(lists[name], pieces, replaced, name, where), fill)
        for name, fill in (rule.also or {}).items()
        if name != "labels"
    }
    stored = _labels(lists["labels"], pieces, replaced) if "labels" in lists else None
    labels = (tokens if stored is None else joined(stored, IGNORED)).astype(np.int64)
    tokens[padding], labels[padding], labels[bounds[:-1]] = rule.pad_id, IGNORED, IGNORED
    for name, values in others.items():
        values[padding] = (rule.also or {})[name]
    positions = np.arange(size) - np.repeat(bounds[:-1], np.diff(bounds))
    rows = starts[is_real].searchsorted(np.arange(1, documents.sequences) * rule.length)
    return {
        rule.column: tokens.reshape(-1, rule.length),
        "labels": labels.reshape(-1, rule.length),
        "position_ids": positions.reshape(-1, rule.length),
        **{name: values.reshape(-1, rule.length) for name, values in others.items()},
        "cu_seqlens": bounds.astype(np.int32),
        **(_for_flash(bounds) if rule.column == "input_ids" else {}),
        "sample_id": [some.tolist() for some in np.split(ids[owners[is_real]], rows)],
    }


def _for_flash(bounds: Ints) -> Columns:
    values = bounds, bounds, *[np.diff(bounds).max()] * 2
    return {name: np.array(value, np.int32) for name, value in zip(FLASH_KEYS, values, strict=True)}


def _beside(
    rows: Sequence[Any],
    tokens: list[Array],
    replaced: Array,
    name: str,
    where: Callable[[int], str],
) -> list[Array]:
    """A column that has a number for each token."""
    found = []
    for at, (values, own) in enumerate(zip(rows, tokens, strict=True)):
        values = np.asarray(values)
        if replaced[at]:  # Its substitute has another length.
            values = np.zeros(len(own), bool)
        if values.dtype.kind not in "biuf" or values.shape != own.shape:
            raise ShardcatError(
                f"{where(at)} has {len(own):,} tokens, and no number for each in {name!r}. "
                "Mend the row, or leave the column out of Pack's also=."
            )
        found.append(values)
    return found


def _labels(rows: Sequence[Any], tokens: list[Array], replaced: Array) -> list[Array]:
    """A row with no labels for its tokens is trained on whole, as one from a pretraining set."""
    found = []
    for values, own, is_replaced in zip(rows, tokens, replaced, strict=True):
        is_ids = isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "iu"
        if is_ids and len(values) != len(own) and not is_replaced:
            _warn_of_other_labels()
        found.append((values if is_ids and len(values) == len(own) else own).astype(np.int64))
    return found


@cache
def _warn_of_other_labels() -> None:
    logging.getLogger("shardcat").warning(
        "Some rows' `labels` are not as long as their tokens, so Pack trains on all those tokens. "
        "If the column is not for each token, leave it out with columns=."
    )


def as_sequences(batch: dict[str, Any]) -> list[dict[str, Any]]:
    """A packed batch as rows for a collate function, each with its own `cu_seqlens`."""
    bounds, length = batch["cu_seqlens"], batch["labels"].shape[1]
    return [
        {
            name: values[at]
            for name, values in batch.items()
            if name not in ("cu_seqlens", *FLASH_KEYS)
        }
        | {
            "cu_seqlens": bounds[(bounds >= at * length) & (bounds <= (at + 1) * length)]
            - at * length
        }
        for at in range(len(batch["labels"]))
    ]
