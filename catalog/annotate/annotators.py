"""The built-in batch functions. Each is made once per worker, and maps a batch to named columns."""

import hashlib
import json
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from catalog.query.attach import read_table
from loaders import formats
from loaders.arrays.columns import is_text
from loaders.errors import RowError, ShardcatError, reason, unknown


class CountTokens:
    """Tokens of a text, with no special tokens, padding or truncation."""

    def __init__(self, column: str, tokenizer: str) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise ShardcatError("Counting tokens needs `pip install tokenizers`.") from None
        path = os.path.join(tokenizer, "tokenizer.json") if os.path.isdir(tokenizer) else tokenizer
        try:
            loaded: Any = (
                Tokenizer.from_file if os.path.exists(tokenizer) else Tokenizer.from_pretrained
            )(path)
        except Exception as error:  # The library raises bare Exceptions, and the Hub's own.
            raise ShardcatError(
                f"Cannot load the tokenizer {tokenizer!r}: {reason(error)}. "
                "Give a Hugging Face model's name, or the path of a tokenizer.json."
            ) from error
        self._column, self._options = column, dict[str, Any](add_special_tokens=False)
        if hasattr(loaded, "compile"):  # tokenizers 1.x
            self._encode = loaded.compile().encode_batch
            self._options |= {"padding": None, "truncation": None}
        else:
            loaded.no_padding()
            loaded.no_truncation()
            self._encode = loaded.encode_batch_fast

    def __call__(self, batch: pa.RecordBatch) -> dict[str, Any]:
        texts = batch[self._column].to_pylist()
        present = [text for text in texts if text is not None]
        if set(map(type, present)) - {str}:
            kind = batch[self._column].type
            raise ShardcatError(f"{self._column!r} is {kind}, and only text can be tokenized.")
        counts = map(len, self._encode(present, **self._options))
        return {"tokens": pa.array([t if t is None else next(counts) for t in texts], pa.int64())}


@dataclass
class Hash:
    """SHA-256 in hex, which for text and bytes is what DuckDB's `sha256()` gives."""

    column: str

    def __call__(self, batch: pa.RecordBatch) -> dict[str, Any]:
        values = batch[self.column]
        contents = (values.cast(pa.large_binary()) if is_text(values.type) else values).to_pylist()
        digests = [c if c is None else hashlib.sha256(_bytes(c)).hexdigest() for c in contents]
        return {"hash": pa.array(digests, pa.string())}


def _bytes(value: Any) -> bytes:
    if isinstance(value, dict) and isinstance(value.get("bytes"), bytes):
        value = value["bytes"]
    if isinstance(value, bytes | str):
        return value.encode() if isinstance(value, str) else value
    return json.dumps(value, separators=(",", ":"), sort_keys=True, default=str).encode()


@dataclass
class ImageInfo:
    """Upright width and height, and whether the whole image decodes."""

    column: str

    def __call__(self, batch: pa.RecordBatch) -> dict[str, Any]:
        from loaders.media.images import Images

        decoder, sizes = Images("tensor"), list[tuple[int, ...] | None]()
        folder = (batch.schema.metadata or {})[b"folder"].decode()
        for value in batch[self.column].to_pylist():
            try:
                pixels = decoder.decode([value], lambda _: folder)[0]
            except RowError:
                pixels = None
            if pixels is not None and not isinstance(pixels, np.ndarray):
                raise ShardcatError(f"{self.column!r} does not hold one encoded image in each row.")
            sizes.append(None if pixels is None else pixels.shape)
        return {
            "width": pa.array([size and size[2] for size in sizes], pa.int32()),
            "height": pa.array([size and size[1] for size in sizes], pa.int32()),
            "valid": pa.array([size is not None for size in sizes]),
        }


class Join:
    """The other columns of the file's row with the same key, or nulls."""

    def __init__(self, path: str, column: str, key: str) -> None:
        table = read_table(path, formats.detect(path))
        if key not in table.schema.names:
            raise unknown("column", key, path, table.schema.names)
        if table.num_columns == 1:
            raise ShardcatError(f"{path} has no column besides {key!r}. There is nothing to join.")
        self._column, self._values = column, table.drop_columns([key])
        self._rows: dict[str | None, int] = {}
        for row, value in enumerate(_keys(table[key])):
            if value is not None and self._rows.setdefault(value, row) != row:
                raise ShardcatError(
                    f"{path} has the {key} {value!r} in rows {self._rows[value] + 1:,} and "
                    f"{row + 1:,}. Keep one row for each key."
                )

    def __call__(self, batch: pa.RecordBatch) -> dict[str, Any]:
        rows = pa.array(map(self._rows.get, _keys(batch[self._column])), pa.int64())
        taken = self._values.take(rows)
        return {name: taken[name].combine_chunks() for name in taken.schema.names}


def _keys(values: pa.Array) -> list[str | None]:
    """As text, since a CSV cannot say whether its 17 is a number or a name."""
    return [None if value is None else str(value) for value in values.to_pylist()]
