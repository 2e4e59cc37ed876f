"""The corpora that several benchmarks read. Each is kept by name, so it has one definition."""

import gzip
import inspect
import io
import os
import sysconfig
import tarfile
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.harness import prepared
from examples.synthetic import write_text, write_tiles, write_tokens, write_web


def text_corpus() -> Path:
    return prepared("text", partial(write_text, shards=200, rows=5000))


def large_file(name: str, size: int) -> Path:
    """One file of at least `size` bytes: those texts over and over, with ids that go on.

    Its name ends in .parquet, .jsonl or .jsonl.gz. Parquet has pyarrow's default row groups.
    """

    def write(folder: Path) -> None:
        folder.mkdir()
        texts, path = pq.read_table(text_corpus()), folder / name
        step = len(texts) if name.endswith(".parquet") else 5000
        with ExitStack() as stack:
            file = stack.enter_context(path.open("wb"))
            if name.endswith(".parquet"):
                add = stack.enter_context(pq.ParquetWriter(file, texts.schema)).write_table
            else:
                out = stack.enter_context(gzip.open(file, "wb", 4)) if ".gz" in name else file
                add = partial(_write_lines, out)
            for start in count(0, step):
                rows = texts.slice(start % len(texts), step)
                add(rows.set_column(0, "id", [np.arange(start, start + step)]))
                if file.tell() >= size:
                    return

    return prepared(f"large-{name}", write) / name


def _write_lines(out: Any, rows: pa.Table) -> None:
    out.write(msgspec.json.Encoder().encode_lines(rows.to_pylist()))


def tile_corpus() -> Path:
    return prepared("tiles-40", partial(write_tiles, shards=40, rows=1000))


def web_corpus() -> Path:
    return prepared("web", partial(write_web, shards=200, rows=100_000, documents=False))


def token_corpus() -> Path:
    return prepared("tokens", partial(write_tokens, shards=20, rows=8000))


def photo_corpus() -> Path:
    """$SHARDCAT_BENCH_PHOTOS is a folder of tars of `jpg` and `cls`. Else they are made up."""
    return Path(os.environ.get("SHARDCAT_BENCH_PHOTOS") or prepared("photos", _write_photos))


def _write_photos(folder: Path) -> None:
    """500 x 375 or upright, with detail at every scale. Half have subsampled colour."""
    folder.mkdir()
    rng, jpegs = np.random.default_rng(0), []
    for number in range(200):
        size = (500, 375) if number % 4 else (375, 500)
        layers = (
            Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)).resize(size)
            for side in (4, 16, 64, 256)
        )
        pixels = np.average([np.asarray(layer) for layer in layers], 0, (4, 3, 2, 1))
        image = Image.fromarray(pixels.astype(np.uint8))
        image.save(out := io.BytesIO(), "JPEG", quality=95, subsampling=2 * (number % 2))
        jpegs.append(out.getvalue())
    for shard in range(8):
        with tarfile.open(folder / f"{shard}.tar", "w") as tar:
            for row in range(1000):
                for end, content in ("cls", b"%d" % row), ("jpg", jpegs[rng.integers(200)]):
                    (member := tarfile.TarInfo(f"{shard}_{row}.{end}")).size = len(content)
                    tar.addfile(member, io.BytesIO(content))


def write_prose(folder: Path) -> None:
    """Text that people wrote, with no document twice: the installed packages' longer docstrings."""
    folder.mkdir()
    sources = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
    quoted = (
        text for file in sources for text in file.read_text("utf-8", "replace").split('"""')[1::2]
    )
    texts = list(dict.fromkeys(inspect.cleandoc(t) for t in quoted if 300 < len(t) < 20_000))
    for shard in range(8):
        pq.write_table(pa.table({"text": texts[shard::8]}), folder / f"{shard}.parquet")
