"""Made-up corpora in the layouts of real ones, for the examples and the benchmarks."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def write_text(folder: Path, shards: int, rows: int) -> None:
    """Parquet with `id`, `text` of about 1 KB with a long tail, and `score`."""
    rng = np.random.default_rng(0)
    letters = rng.integers(ord("a"), ord("z") + 1, (5000, 9), np.uint8)
    words = [bytes(word[: 2 + at % 8]).decode() for at, word in enumerate(letters)]
    story = " ".join(words[at % 5000] for at in rng.zipf(1.2, 1_000_000).tolist())
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        sizes = rng.lognormal(6.6, 0.7, rows).clip(40, 20_000).astype(int)
        ends = rng.integers(20_000, len(story), rows)
        texts = [story[end - size : end] for end, size in zip(ends, sizes, strict=True)]
        ids = range(shard * rows, (shard + 1) * rows)
        table = pa.table({"id": ids, "text": texts, "score": rng.random(rows)})
        pq.write_table(table, folder / f"part_{shard:05}.parquet")
