"""What an epoch costs the cache, in bytes: written, held on disk, decoded and fetched.

Each epoch runs in a new process with an empty cache. Nothing is timed. For the last figure, run
this under `.ci/s3-server`.

Written is the larger of what the process passed to `write` and the blocks that it left. Held is the
most found, with the process stopped, in the cache's files and in deleted ones that it has mapped or
open. A pass is what the formats decode for an epoch of the same manifest with no limit.
"""

import json
import os
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from benchmarks.harness import prepared, require, scratch, verdict
from benchmarks.proxy import environment, new_folder, proxy_to, upload
from catalog import Catalog
from examples.synthetic import write_text
from loaders import Blocks, Loader, ManifestDataset, Shards, Stream
from loaders.read.shard_file import ShardFile

SHARDS, ROWS, BATCH = 400, 1000, 256
FORMATS = ("parquet", "jsonl.zst")
EVERYTHING = "SELECT sample_id FROM samples"
_BLOCK = 4096


@dataclass(frozen=True)
class Epoch:
    delivered: int
    """As Arrow would hold the rows."""
    digest: str
    decoded: int
    written: int
    held: int


def write(folder: Path) -> None:
    write_text(folder / "parquet", SHARDS, ROWS)
    (folder / "jsonl.zst").mkdir()
    for path in (folder / "parquet").iterdir():
        lines = (json.dumps(row) + "\n" for row in pq.read_table(path).to_pylist())
        with pa.output_stream(folder / "jsonl.zst" / f"{path.stem}.jsonl.zst") as out:
            out.write("".join(lines).encode())


def bytes_written() -> int:
    return int(Path("/proc/self/io").read_text().partition("wchar:")[2].split()[0])


def read(manifest: Path, options: dict[str, Any]) -> tuple[int, str, int, int]:
    decode, sizes = ShardFile.batches_from, []

    def counted(*arguments: Any) -> Iterator[tuple[int, pa.RecordBatch]]:
        for start, batch in decode(*arguments):
            sizes.append(batch.nbytes)
            yield start, batch

    delivered, digest, before = 0, xxhash.xxh3_64(), bytes_written()
    with mock.patch.object(ShardFile, "batches_from", counted):
        for batch in Loader(ManifestDataset(manifest), **options):
            digest.update(text := "".join(batch["text"]).encode())
            delivered += len(text) + (4 + 8 + 8) * len(batch["text"])
    return delivered, digest.hexdigest(), sum(sizes), bytes_written() - before


def on_disk(folder: Path, process: int) -> int:
    """Each file counts at its full length, though part of it may be a hole."""
    links = [*Path(f"/proc/{process}/map_files").iterdir(), *Path(f"/proc/{process}/fd").iterdir()]
    sizes = {}
    for path in [*folder.rglob("*"), *links]:
        with suppress(OSError):
            if not path.is_symlink() or os.readlink(path).startswith(str(folder)):
                status = path.stat()
                sizes[status.st_ino] = status.st_size + -status.st_size % _BLOCK
    return sum(sizes.values())


def epoch(manifest: Path, limit: float = 1e12, watch: bool = False, **options: Any) -> Epoch:
    folder, held = scratch("cache-cache"), 0
    options.setdefault("batch_size", BATCH)
    settings = {"SHARDCAT_CACHE": str(folder), "SHARDCAT_CACHE_LIMIT": str(int(limit))}
    with mock.patch.dict(os.environ, settings), ProcessPoolExecutor(1, get_context("spawn")) as one:
        process = one.submit(os.getpid).result()
        running = one.submit(read, manifest, options)
        while watch and not running.done():
            os.kill(process, signal.SIGSTOP)
            os.waitid(os.P_PID, process, os.WSTOPPED)
            try:
                held = max(held, on_disk(folder, process))
            finally:
                os.kill(process, signal.SIGCONT)
            time.sleep(0.1)
        delivered, digest, decoded, written = running.result()
        left = on_disk(folder, process)
    return Epoch(delivered, digest, decoded, max(written, left), max(held, left))


def report(work: str, ratio: float, of: str, target: float | None) -> None:
    met = "" if target is None else verdict(target, ratio <= target)
    print(f"{work}: {ratio:.2f}x {of}{met}", flush=True)


def selections(name: str, catalog: Catalog, work: Path) -> None:
    for percent in (1, 15):
        query = f"{EVERYTHING} WHERE uniform(draw_key, 0) < {percent / 100}"
        done = epoch(Path(catalog.manifest(query, work / f"{percent}.manifest")), shuffle=True)
        share = done.written / done.delivered
        report(f"{name}, a {percent}% selection, written", share, "the selected bytes", 1.5)


def passes(name: str, manifest: Path) -> None:
    for shuffle, part, target in (True, 4, 9), (Stream(), 10, 1.2), (Blocks(128, 8), 10, None):
        free = epoch(manifest, shuffle=shuffle)
        tight = epoch(manifest, free.delivered / part, shuffle=shuffle)
        require(tight.digest == free.digest, "the batches are the same under any limit")
        work = f"{name}, shuffle={shuffle}, limit 1/{part}, decoded"
        report(work, tight.decoded / free.decoded, "one pass", target)


def mixture(name: str, files: list[Path], work: Path) -> None:
    catalog, parts = Catalog(work / "four.duckdb"), {}
    for n in range(4):
        catalog.build(files[n::4], name=f"d{n}")
        parts[catalog.manifest(f"{EVERYTHING} WHERE dataset = 'd{n}'", work / f"d{n}")] = 1
    catalog.mix(parts, manifest := work / "mix.manifest")
    limit = epoch(manifest).delivered / 10
    for shuffle in (False, True, Shards(), Blocks(128, 8), Stream(4)):
        held = epoch(manifest, limit, watch=True, shuffle=shuffle).held
        report(f"{name}, a mix of four, shuffle={shuffle}, held", held / limit, "the limit", 1.1)


def one_lane(name: str, corpus: Path, work: Path) -> None:
    if not (server := os.environ.get("SHARDCAT_TEST_S3")):
        print("Skipped object storage: run this under .ci/s3-server.")
        return
    size = sum(path.stat().st_size for path in corpus.iterdir())
    os.environ.update(environment(server))
    catalog = Catalog(work / "remote.duckdb")
    catalog.build(upload(corpus, new_folder()), name="text", workers=1)
    manifest = Path(catalog.manifest(EVERYTHING, work / "remote.manifest"))
    decoded = epoch(work / "all.manifest").delivered
    rank = partial(epoch, manifest, shuffle=Stream(lanes=8), batch_size=BATCH // 8, world_size=8)
    with proxy_to(server) as proxy, mock.patch.dict(os.environ, environment(proxy.endpoint)):
        for limit, said, target in (
            (1e12, "no limit", 1.25),
            (decoded / 10, "limit 1/10", 1.25),
            (size / 10, "limit 1/10 of the compressed size", None),  # The window may not fit.
        ):
            proxy.reset()
            rank(limit, rank=3)
            work_done = f"{name}, Stream(lanes=8), one rank of eight, {said}, fetched"
            report(work_done, 8 * proxy.sent / size, "an eighth of the corpus", target)


def main() -> None:
    folder = prepared("cache-text", write)
    print(f"{SHARDS} shards of {ROWS:,} documents")
    for name in FORMATS:
        work = scratch(f"cache-{name}")
        catalog = Catalog(work / "catalog.duckdb")
        catalog.build(folder / name, name="text")
        selections(name, catalog, work)
        passes(name, Path(catalog.manifest(EVERYTHING, work / "all.manifest")))
        mixture(name, sorted((folder / name).iterdir()), work)
        one_lane(name, folder / name, work)


if __name__ == "__main__":
    main()
