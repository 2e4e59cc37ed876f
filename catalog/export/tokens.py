"""Rows as Megatron's `.bin` and `.idx`: each is a document of one sequence."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from loaders.arrays.columns import Array, as_list, is_list, is_number, numpy_dtype
from loaders.errors import ShardcatError, listed
from loaders.formats.tensor.megatron import DTYPES, Index
from loaders.manifest.file import Manifest
from loaders.manifest.header import DatasetInfo
from loaders.read.manifest_reader import ManifestReader

_NAMES = ("input_ids", "tokens", "token_ids")
_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


@dataclass(frozen=True)
class Tokens:
    """What is exported."""

    columns: tuple[str, ...]
    """For each of the manifest's datasets, the column with its tokens. '' if it is not in use."""
    dtype: np.dtype[Any]


def choose(manifest: Manifest) -> Tokens:
    carried = {name: manifest.schema.field(name).type for name in manifest.carried}
    used = set(manifest.dataset_codes[manifest.shards["selected"].to_numpy() > 0].tolist())
    found = {code: _column(manifest.header.datasets[code], carried) for code in used}
    dtype = np.result_type(*{dtype for _, dtype in found.values()} or {_INT32})
    names = (found[at][0] if at in used else "" for at in range(len(manifest.header.datasets)))
    return Tokens(tuple(names), dtype)


def _column(dataset: DatasetInfo, carried: Mapping[str, pa.DataType]) -> tuple[str, np.dtype[Any]]:
    """The name of its tokens, and their type, or the nearest one that Megatron has."""
    kinds = {c.name: c.arrow_type for c in dataset.columns}
    kinds |= {name: kind for name, kind in carried.items() if is_list(kind)}
    lists = {
        name: numpy_dtype(kind.value_type)
        for name, kind in kinds.items()
        if is_list(kind) and is_number(kind.value_type)
    }
    # The catalog has no type for these. Each value is checked as it is written.
    untyped = [c.name for c in dataset.columns if c.kind == "tensor" and c.arrow_type == pa.null()]
    lists = dict.fromkeys(untyped, _INT32) | lists
    whole = [name for name, dtype in lists.items() if dtype.kind in "iu"]
    names = [name for name in _NAMES if name in lists][:1] or whole
    if not names and dataset.unscanned:
        return _NAMES[0], _INT32
    if len(names) != 1:
        has = f"several lists of integers ({listed(names)})" if names else "no list of integers"
        raise ShardcatError(
            f"--as megatron needs one column of tokens, but {dataset.name!r} has {has}. "
            "Make one with `catalog annotate --as input_ids`, or select it AS input_ids."
        )
    dtype = lists[names[0]]
    return names[0], dtype if dtype in DTYPES else _INT64 if dtype.itemsize == 8 else _INT32


def write_tokens(
    rows: ManifestReader, tokens: Tokens, batches: Iterator[range], target: Path
) -> None:
    with target.open("wb") as out:
        for batch in batches:
            documents = _documents(rows, tokens, batch)
            stream = np.concatenate(documents, dtype=tokens.dtype, casting="unsafe")
            if {document.dtype for document in documents} != {tokens.dtype}:
                _check_cast(rows, batch, documents, stream)
            out.write(stream.data)


def write_index(
    rows: ManifestReader, tokens: Tokens, batches: Iterator[range], target: Path
) -> None:
    parts = [np.array(list(map(len, _documents(rows, tokens, b))), np.int32) for b in batches]
    lengths = np.concatenate(parts)
    Index(tokens.dtype, lengths, np.arange(len(lengths) + 1)).save(target)


def _documents(rows: ManifestReader, tokens: Tokens, batch: range) -> list[Array]:
    manifest, positions = rows.manifest, np.arange(batch.start, batch.stop)
    columns = {name: as_list(column) for name, column in rows.read(positions).items()}
    codes = manifest.dataset_codes[manifest.locate(positions).shards].tolist()
    documents = []
    for at, code in enumerate(codes):
        value = columns[name := tokens.columns[code]][at]
        document = np.asarray(value, None if value is None or len(value) else tokens.dtype)
        if document.ndim != 1 or document.dtype.kind not in "iuf":
            raise ShardcatError(
                f"{rows.where(batch[at])} has no flat list of tokens in {name!r}. "
                "Leave it out of the manifest."
            )
        documents.append(document)
    return documents


def _check_cast(rows: ManifestReader, batch: range, documents: list[Array], stream: Array) -> None:
    exact = np.concatenate(documents)
    if (wrong := (exact != stream) & (exact == exact)).any():
        at = np.cumsum(list(map(len, documents))).searchsorted(wrong.argmax(), "right")
        raise ShardcatError(
            f"{rows.where(batch[at])} has the token {exact[wrong.argmax()]}, which {stream.dtype} "
            "cannot hold. Leave it out of the manifest, or export --as parquet."
        )
