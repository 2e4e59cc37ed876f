"""The share of its time for which one thread that makes batches holds the GIL, for each decoder.

That sets a ceiling on threads: at 8%, twelve of them would keep the GIL busy all the time.

The Loader runs in the caller, on one core. A thread on another core wakes about each millisecond,
and finds the GIL held if it must sleep a second time to get it, which Linux counts. Work that
holds the GIL always, never, and for a known share of its time checks that method first.
"""

import hashlib
import os
import random
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from benchmarks import dino, sound, spans
from benchmarks.corpora import photo_corpus
from benchmarks.harness import all_rows, on_cores, prepared, require
from examples.synthetic import write_tiles
from loaders import Audio, Image, Loader, ManifestDataset, Video

GAP, SECONDS, ROUNDS, TARGET = 0.001, 2, 3, 0.08


def share_held(work: Callable[[], object], core: int) -> float:
    """Of the time for which `work` is called again and again, as a thread on `core` finds it."""
    with ThreadPoolExecutor(1) as pool:
        share = pool.submit(probe, core)
        while not share.done():
            work()
        return share.result()


def probe(core: int) -> float:
    os.sched_setaffinity(0, [core])
    end, held, free = time.perf_counter() + SECONDS, 0.0, 0.0
    while (start := time.perf_counter()) < end:
        before = _sleeps()
        time.sleep(gap := GAP * random.uniform(0.5, 1.5))  # Even gaps could fall into step with it.
        if _sleeps() - before > 1:
            # A long hold counts for all the looks that it kept this thread from taking.
            held += 1 + (time.perf_counter() - start - gap) // GAP
        else:
            free += 1
    return held / (held + free)


def _sleeps() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def check_method(core: int) -> None:
    block, seconds = bytes(1 << 20), [0.0, 0.0]

    def mixed(count: int) -> None:
        start = time.perf_counter()
        sum(range(count))
        middle = time.perf_counter()
        hashlib.sha256(block)  # It releases the GIL.
        seconds[0] += middle - start
        seconds[1] += time.perf_counter() - start

    for count in 0, 3000, 10_000_000:
        seconds[:] = 0, 0
        found, known = share_held(partial(mixed, count), core), seconds[0] / seconds[1]
        print(f"Work that holds it for {known:.1%} by the clock: {found:.1%}", flush=True)
        require(abs(found - known) < 0.03, "the probe finds a known share")


def cases() -> Iterator[tuple[str, ManifestDataset, int, bool]]:
    """Each with its batch size, and whether it has the target."""
    corpus = prepared("tiles-4", partial(write_tiles, shards=4, rows=1000))
    tiles = partial(ManifestDataset, all_rows("gil-tiles", corpus / "shards"), columns=["jpg"])
    yield "JPEG tiles", tiles(images="tensor"), 64, True
    yield "JPEG tiles as PIL images", tiles(images="pil"), 64, False
    manifest = all_rows("gil-photos", photo_corpus())

    def photos(views: Any) -> ManifestDataset:
        return ManifestDataset(manifest, columns=["jpg", "cls"], decoders={"jpg": views})

    yield "Random crops", photos(Image(224, crop="random", flip=0.5)), 64, True
    yield "Centre crops", photos(Image(224, resize=256)), 64, False
    yield "DINOv2's recipe", photos(dino.VIEWS), 64, False
    corpus = prepared(f"flac-{sound.RATE}", partial(sound.write_clips, sound.RATE))
    clips = all_rows("gil-sound", corpus / "clips.tar")
    yield "FLAC", ManifestDataset(clips, decoders={"flac": Audio(sound.RATE)}), sound.BATCH, False
    rows = [("short.mp4", at / 4, float(spans.VIDEO_SPAN)) for at in range(16)]
    videos = spans.dataset_of(prepared("spans", spans.write_corpus), rows, Video(8, 224))
    yield "Spans of MP4", videos, spans.VIDEO_BATCH, False


def main() -> None:
    cores = sorted(os.sched_getaffinity(0))
    require(len(cores) > 1, "the probe has a core of its own")
    with on_cores(1):
        check_method(cores[1])
        for name, dataset, rows, has_target in cases():
            batches = Loader(dataset, rows, shuffle=True).endless()
            next(batches)
            shares = [share_held(batches.__next__, cores[1]) for _ in range(ROUNDS)]
            share = statistics.median(shares)
            outcome = f"; target {TARGET:.0%} {'met' if share < TARGET else 'MISSED'}"
            spread = f"{min(shares):.1%} to {max(shares):.1%}"
            print(f"{name}: the GIL is held for {share:.1%} ({spread}){outcome * has_target}")


if __name__ == "__main__":
    main()
