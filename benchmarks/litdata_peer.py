"""Convert corpora to LitData's own format and read them, as its documentation does."""

import contextlib
import os
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq


def text_rows(path: Path) -> Iterator[Any]:
    yield from pq.read_table(path).to_pylist()


def token_streams(path: Path) -> Iterator[Any]:
    yield np.load(path)


def tile_rows(path: Path) -> Iterator[Any]:
    with tarfile.open(path) as archive:
        for member in archive:
            if member.name.endswith(".jpg") and (file := archive.extractfile(member)):
                yield {"jpg": file.read()}


def convert(kind: str, corpus: Path, target: Path) -> None:
    """In a process of its own, since LitData spawns workers that import the main module."""
    env = os.environ | {"DATA_OPTIMIZER_CACHE_FOLDER": f"{target}.chunks"}
    command = [sys.executable, "-m", "benchmarks.litdata_peer", kind, str(corpus), str(target)]
    subprocess.run(command, env=env, check=True, capture_output=True)


def loader(folder: Path, batch_size: int, workers: int, **options: Any) -> Any:
    import litdata

    dataset = litdata.StreamingDataset(str(folder), shuffle=True, **options)
    return litdata.StreamingDataLoader(dataset, batch_size=batch_size, num_workers=workers)


def _optimize(kind: str, corpus: Path, target: str) -> None:
    import litdata

    rows, pattern = {
        "text": (text_rows, "*.parquet"),
        "tokens": (token_streams, "*.npy"),
        "tiles": (tile_rows, "*.tar"),
    }[kind]
    options = {
        "chunk_bytes": "64MB",
        "item_loader": litdata.TokensLoader() if kind == "tokens" else None,
    }
    with contextlib.chdir(corpus.parent):
        litdata.optimize(rows, sorted(corpus.rglob(pattern)), target, num_workers=2, **options)


if __name__ == "__main__":
    _optimize(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
