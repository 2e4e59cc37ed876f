"""The corpora that several benchmarks read. Each is kept by name, so it has one definition."""

from functools import partial
from pathlib import Path

from benchmarks.harness import prepared
from examples.synthetic import write_text, write_tiles, write_tokens, write_web


def text_corpus() -> Path:
    return prepared("text", partial(write_text, shards=200, rows=5000))


def tile_corpus() -> Path:
    return prepared("tiles-40", partial(write_tiles, shards=40, rows=1000))


def web_corpus() -> Path:
    return prepared("web", partial(write_web, shards=200, rows=100_000, documents=False))


def token_corpus() -> Path:
    return prepared("tokens", partial(write_tokens, shards=20, rows=8000))
