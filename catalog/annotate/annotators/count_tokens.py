"""`--count-tokens`: the tokens of a text, with no special tokens, padding or truncation."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow as pa

from catalog.annotate.annotators.base import Annotator, BatchFunction, Flag
from loaders.arrays.as_written import plain
from loaders.errors import ShardcatError, reason

Encode = Callable[[list[str]], Any]


class CountTokens(Annotator):
    FLAGS = (
        Flag("count_tokens", "COL", "Count this text's tokens, as `tokens`."),
        Flag("tokenizer", "NAME", "A Hugging Face model, or a tokenizer.json."),
    )

    def __init__(self, as_: str | None, count_tokens: str, tokenizer: str) -> None:
        self.name = self.prefix = as_ or "tokens"
        self.identity, self.inputs = f"tokens of {count_tokens} by {tokenizer}", [count_tokens]
        self._column, self._tokenizer = count_tokens, tokenizer

    def start(self) -> BatchFunction:
        return partial(self._count, _load_tokenizer(self._tokenizer))

    def _count(self, encode: Encode, batch: pa.RecordBatch) -> pa.Array:
        texts = plain(batch[self._column]).to_pylist()
        present = [text for text in texts if text is not None]
        if set(map(type, present)) - {str}:
            kind = batch[self._column].type
            raise ShardcatError(f"{self._column!r} is {kind}, and only text can be tokenized.")
        counts = map(len, encode(present))
        return pa.array([text if text is None else next(counts) for text in texts], pa.int64())


def _load_tokenizer(tokenizer: str) -> Encode:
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
    if hasattr(loaded, "compile"):  # tokenizers 1.x
        encode = loaded.compile().encode_batch
        return partial(encode, add_special_tokens=False, padding=None, truncation=None)
    loaded.no_padding()
    loaded.no_truncation()
    return partial(loaded.encode_batch_fast, add_special_tokens=False)
