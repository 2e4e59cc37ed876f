"""What the quality rules of Gopher and FineWeb measure. sql/quality_macros.sql has their limits."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from catalog.annotate.text.words import Items, lines_of, paragraphs_of, words_of
from loaders.arrays.columns import Array, Ints

_STOP_WORDS = ["the", "be", "to", "of", "and", "that", "have", "with"]
_BULLET = "^[-*\u2022\u2023\u2043\u25aa\u25cf\u25e6]"
_ELLIPSIS = "(\\.\\.\\.|\u2026)$"
_SENTENCE_END = "[.!?\u3002\uff01\uff1f\u061f\u06d4\u0964]$"
_SHORT_LINE = 30
_COUNTS = ("words", "lines", "stop_words")


def text_stats(texts: pa.Array) -> pa.StructArray:
    words, all_lines = words_of(texts), lines_of(texts)
    lengths = words.each(pc.utf8_length(words.distinct))
    found = dict(_of_words(words, lengths, all_lines.sums() - 1))
    found |= _of_lines(lines := all_lines.filled())
    found |= _repeats("line", lines)
    found |= _repeats("paragraph", paragraphs_of(all_lines))
    found |= _of_ngrams(words, lengths)
    columns = [v.astype(np.int32 if name in _COUNTS else np.float32) for name, v in found.items()]
    return pa.StructArray.from_arrays(columns, list(found), mask=texts.is_null())


def _share(part: Array, whole: Array) -> Array:
    shares: Array = part / np.maximum(whole, 1)
    return shares


def _of_words(words: Items, lengths: Array, newlines: Array) -> Iterator[tuple[str, Array]]:
    count, distinct = words.sums(), words.distinct

    def per_word(values: pa.Array) -> Array:
        return _share(words.sums(words.each(values)), count)

    yield "words", count
    yield "mean_word_length", _share(words.sums(lengths), count)
    yield "hashes_per_word", per_word(pc.count_substring(distinct, "#"))
    ellipses = pc.add(pc.count_substring(distinct, "..."), pc.count_substring(distinct, "\u2026"))
    yield "ellipses_per_word", per_word(ellipses)
    yield "newlines_per_word", _share(newlines, count)
    yield "alphabetic_words", per_word(pc.match_substring_regex(distinct, r"\pL"))
    stops = words.each(pc.index_in(pc.ascii_lower(distinct), pa.array(_STOP_WORDS)).fill_null(-1))
    has = np.zeros((words.texts, len(_STOP_WORDS) + 1), bool)
    has[words.owners, stops] = True
    yield "stop_words", has[:, :-1].sum(axis=1)


def _of_lines(lines: Items) -> Iterator[tuple[str, Array]]:
    yield "lines", (count := lines.sums())
    for name, test in (
        ("bullet_lines", pc.match_substring_regex(lines.distinct, _BULLET)),
        ("ellipsis_lines", pc.match_substring_regex(lines.distinct, _ELLIPSIS)),
        ("punctuated_lines", pc.match_substring_regex(lines.distinct, _SENTENCE_END)),
        ("short_lines", pc.less_equal(pc.utf8_length(lines.distinct), _SHORT_LINE)),
    ):
        yield name, _share(lines.sums(lines.each(test)), count)


def _numbered(keys: Ints) -> tuple[Ints, Array]:
    """Numbers for the keys by first appearance, and whether each key has come before."""
    codes = pa.array(keys).dictionary_encode().indices.to_numpy().astype(np.int64)
    return codes, np.diff(np.maximum.accumulate(codes), prepend=-1) == 0


def _repeats(kind: str, items: Items) -> Iterator[tuple[str, Array]]:
    is_repeat, lengths = _numbered(items.in_text)[1], items.each(pc.utf8_length(items.distinct))
    yield f"duplicate_{kind}s", _share(items.sums(is_repeat), items.sums())
    yield f"duplicate_{kind}_chars", _share(items.sums(lengths * is_repeat), items.sums(lengths))


def _of_ngrams(words: Items, lengths: Array) -> Iterator[tuple[str, Array]]:
    """An n-gram can repeat only if its first n - 1 words do, so each round looks at fewer."""
    chars, before = words.sums(lengths), np.append(0, np.cumsum(lengths, dtype=np.int64))
    ends = np.cumsum(words.sums())[words.owners]
    starts, codes = np.arange(len(lengths)), _numbered(words.in_text)[0]
    counts = np.bincount(codes)[codes]
    for n in range(2, 11):
        keep = (counts > 1) & (starts + n <= ends[starts])
        starts = starts[keep]
        codes, is_repeat = _numbered(
            codes[keep] * len(words.distinct) + words.codes[starts + n - 1]
        )
        counts = np.bincount(codes)[codes]
        if n <= 4:
            at, times = starts[is_repeat], counts[is_repeat]
            top = np.zeros(words.texts, np.int64)  # The most frequent, and of those the longest.
            np.maximum.at(top, words.owners[at], times << 32 | before[at + n] - before[at])
            yield f"top_{n}gram_chars", _share((top >> 32) * (top & 0xFFFFFFFF), chars)
        else:
            at = starts[is_repeat]
            until = np.minimum(at + n, np.append(at[1:], len(lengths)))  # Overlaps count once.
            covered = np.bincount(words.owners[at], before[until] - before[at], words.texts)
            yield f"duplicate_{n}gram_chars", _share(covered, chars)
