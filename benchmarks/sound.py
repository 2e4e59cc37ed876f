"""FLAC from tars to 16 kHz float32 in batches of 32, beside its libraries alone."""

import tarfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr

from benchmarks.harness import CORES, all_rows, compare, drain, prepared, race, require
from loaders import Audio, Loader, ManifestDataset

BATCH, CLIPS, RATE = 32, 640, 16_000


def write_clips(rate: int, folder: Path) -> None:
    """Mono, of 4 to 16 seconds: a swelling tone in noise, which packs about as well as speech."""
    (folder / "loose").mkdir(parents=True)
    rng = np.random.default_rng(0)
    with tarfile.open(folder / "clips.tar", "w") as tar:
        for number in range(CLIPS):
            time = np.arange(int(rng.uniform(4, 16) * rate)) / rate
            voice = np.sin(time * rng.uniform(600, 2000)) * np.sin(time * 9) / 4
            path = folder / "loose" / f"{number:04}.flac"
            soundfile.write(path, voice + rng.normal(0, 0.003, len(time)), rate)
            tar.add(path, path.name)


def decoded(path: Path) -> Any:
    samples, rate = soundfile.read(path, dtype="float32")
    return samples if rate == RATE else soxr.resample(samples, rate, RATE)


def libraries_alone(paths: list[Path]) -> int:
    """The floor: each clip from a file of its own, in order, and kept by nobody."""
    with ThreadPoolExecutor(CORES) as pool:
        shares = (paths[start::CORES] for start in range(CORES))
        return sum(pool.map(lambda share: sum(len(decoded(path)) > 0 for path in share), shares))


def main() -> None:
    for rate in RATE, 44_100:
        corpus = prepared(f"flac-{rate}", partial(write_clips, rate))
        paths, manifest = sorted(corpus.glob("loose/*")), all_rows("sound", corpus / "clips.tar")
        dataset = ManifestDataset(manifest, decoders={"flac": Audio(RATE)})
        require(np.array_equal(dataset[3]["flac"], decoded(paths[3])), "the samples are the same")
        ours = drain(Loader(dataset, BATCH, shuffle=True).endless(), CLIPS // BATCH, BATCH)
        rates = race({"shardcat": ours, "the libraries": partial(libraries_alone, paths)}, 11)
        compare(f"FLAC of {rate:,} Hz", rates, "the libraries", 0.85)


if __name__ == "__main__":
    main()
