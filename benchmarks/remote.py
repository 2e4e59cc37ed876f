"""Bytes fetched from object storage. Run it under `.ci/s3-server`."""

import io
import os
import tarfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import loaders
from benchmarks.harness import prepared, require, scratch, verdict
from benchmarks.proxy import Proxy, environment, new_folder, proxy_to, upload
from catalog import Catalog

SHARDS, ROWS, BATCH = 16, 1000, 64
BLOCKS = loaders.Blocks(128, 4)


def write(folder: Path, shards: int = SHARDS, rows: int = ROWS, size: int = 16_000) -> None:
    folder.mkdir()
    random = np.random.default_rng(0)
    for shard in range(shards):
        with tarfile.open(folder / f"{shard:02}.tar", "w") as tar:
            for row in range(shard * rows, (shard + 1) * rows):
                members = {
                    "dat": random.bytes(int(random.integers(size // 2, size * 3 // 2))),
                    "cls": b"%d" % row,
                }
                for extension, content in members.items():
                    info = tarfile.TarInfo(f"{row:06}.{extension}")
                    info.size = len(content)
                    tar.addfile(info, io.BytesIO(content))


def epoch(manifest: Path, ranks: int, rank: int) -> list[int]:
    """The numbers of the rows that one rank gets."""
    dataset = loaders.ManifestDataset(manifest)
    loader = loaders.Loader(dataset, BATCH // ranks, shuffle=BLOCKS, rank=rank, world_size=ranks)
    return [int(number) for batch in loader for number in batch["cls"]]


def report(work: str, proxy: Proxy, corpus: int, target: float | None = None) -> None:
    share = proxy.sent / corpus
    met = "" if target is None else verdict(target, share <= target)
    print(f"{work}: {share:.4f}x the corpus in {proxy.requests:,} requests{met}", flush=True)
    proxy.reset()


def main() -> None:
    server = os.environ.get("SHARDCAT_TEST_S3")
    if not server:
        print("Skipped object storage: run this under .ci/s3-server.")
        return
    folder, work = prepared("remote", write), scratch("remote")
    corpus = sum(path.stat().st_size for path in folder.iterdir())
    print(f"{SHARDS} tars, {SHARDS * ROWS:,} samples, {corpus:,} bytes; {BLOCKS}")
    os.environ.update(environment(server), SHARDCAT_CACHE=str(scratch("remote-cache")))
    url, catalog = upload(folder, new_folder()), Catalog(work / "catalog.duckdb")
    with proxy_to(server) as proxy:
        os.environ.update(environment(proxy.endpoint), SHARDCAT_CACHE_LIMIT=str(corpus // 10))
        catalog.build(url, name="tars", workers=1)
        report("build", proxy, corpus)

        everything = "SELECT sample_id FROM samples"
        few = f"{everything} ORDER BY uniform(draw_key, 0) LIMIT {SHARDS * ROWS // 100}"
        rows = epoch(Path(catalog.manifest(few, work / "few.manifest")), 1, 0)
        require(len(set(rows)) == SHARDS * ROWS // 100, "the selection comes whole")
        report("a 1% selection", proxy, corpus, 0.03)

        manifest = Path(catalog.manifest(everything, work / "all.manifest"))
        for ranks in (1, 2):
            scratch("remote-cache")
            with ProcessPoolExecutor(ranks, get_context("spawn")) as pool:
                shares = pool.map(partial(epoch, manifest, ranks), range(ranks))
                rows = [row for share in shares for row in share]
            require(sorted(rows) == list(range(SHARDS * ROWS)), "every row comes once")
            report(f"an epoch, cache of a tenth, world size {ranks}", proxy, corpus, 1.1)


if __name__ == "__main__":
    main()
