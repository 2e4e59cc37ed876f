"""`--count-tokens`: the tokens of a text, with no special tokens, padding or truncation."""

from functools import partial

import pyarrow as pa

from catalog.annotate.annotators._tokenizers import TOKENIZER, Encode, encoder_of, load
from catalog.annotate.annotators.base import Annotator, BatchFunction, Flag
from catalog.annotate.text.column import texts_in


class CountTokens(Annotator):
    FLAGS = (
        Flag("count_tokens", "COL", "Count this text's tokens, as `tokens`."),
        TOKENIZER,
    )

    def __init__(self, as_: str | None, count_tokens: str, tokenizer: str) -> None:
        self.name = self.prefix = as_ or "tokens"
        self.identity, self.inputs = f"tokens of {count_tokens} by {tokenizer}", [count_tokens]
        self._column, self._tokenizer = count_tokens, tokenizer

    def start(self) -> BatchFunction:
        return partial(self._count, encoder_of(load(self._tokenizer)))

    def _count(self, encode: Encode, batch: pa.RecordBatch) -> pa.Array:
        texts = texts_in(batch, self._column)
        counts = map(len, encode([text for text in texts if text is not None]))
        return pa.array([text if text is None else next(counts) for text in texts], pa.int64())
