"""224-pixel JPEGs from tars to uint8 batches of 64, and indexing those tars."""

import io
import json
import tarfile
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import torch
import webdataset
from PIL import Image
from torch.utils.data import DataLoader

from benchmarks import litdata_peer
from benchmarks.corpora import tile_corpus
from benchmarks.harness import (
    CORES,
    all_rows,
    baseline,
    both_ways,
    compare,
    drain,
    on_cores,
    prepared,
    race,
    require,
    scratch,
)
from catalog import Catalog
from loaders import Loader, ManifestDataset

BATCH, BATCHES = 64, 60


def as_tensor(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def with_pillow(row: dict[str, Any]) -> torch.Tensor:
    return as_tensor(Image.open(io.BytesIO(row["jpg"])).convert("RGB"))


def with_simplejpeg(row: dict[str, Any]) -> torch.Tensor:
    return torch.from_numpy(simplejpeg.decode_jpeg(row["jpg"])).permute(2, 0, 1)


def shuffled_webdataset(tars: list[str]) -> Any:
    return webdataset.WebDataset(tars, shardshuffle=100).shuffle(1000).map(with_simplejpeg)


def cropped(image: torch.Tensor) -> torch.Tensor:
    top, left = torch.randint(32, (2,)).tolist()
    return image[:, top : top + 192, left : left + 192]


def decode_only(jpegs: list[bytes], threads: int) -> int:
    """The floor: bytes that are in memory already, into a buffer that is too."""

    def decode(share: int) -> None:
        buffer = np.empty((224, 224, 3), np.uint8)
        for jpeg in jpegs[share::threads]:
            simplejpeg.decode_jpeg(jpeg, buffer=buffer)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(decode, range(threads)))
    return len(jpegs)


def read_with_tarfile(tars: list[str]) -> int:
    rows = []
    for path in tars:
        with tarfile.open(path) as archive:
            files = (archive.extractfile(m) for m in archive if m.name.endswith(".json"))
            rows += [json.load(file) for file in files if file]
    return len(rows)


def time_reading(corpus: Path, tars: list[str]) -> None:
    manifest = all_rows("tiles", corpus / "shards")
    ours = ManifestDataset(manifest, columns=["jpg"], images="tensor")
    encoded = ManifestDataset(manifest, columns=["jpg"], images="bytes")
    rows = encoded.__getitems__(range(BATCH * BATCHES))
    expected = torch.stack([with_pillow(row) for row in rows[:BATCH]]).int()
    require(
        (next(iter(Loader(ours, BATCH)))["jpg"] - expected).abs().max() <= 1, "pixels are Pillow's"
    )
    floor = partial(decode_only, [row["jpg"] for row in rows])

    converted = prepared("tiles-litdata", partial(litdata_peer.convert, "tiles", corpus))
    streamed = partial(litdata_peer.loader, converted, BATCH, transform=with_simplejpeg)
    web = shuffled_webdataset(tars)
    rates = race(
        {
            "shardcat": drain(Loader(ours, BATCH, shuffle=True), BATCHES, BATCH),
            "two workers": drain(Loader(ours, BATCH, shuffle=True, num_workers=2), BATCHES, BATCH),
            **both_ways(
                "webdataset", lambda n: drain(DataLoader(web, BATCH, num_workers=n), BATCHES, BATCH)
            ),
            **both_ways("LitData", lambda n: drain(streamed(n), BATCHES, BATCH)),
        }
    )
    for peer, target in (("webdataset", 4), ("LitData", 1.5)):
        compare("tiles, two cores", rates, peer, target)
    compare("tiles, two workers", rates, "shardcat", 0.8, ours="two workers")

    for count, name in ((2, "two cores"), (1, "one core")):
        with on_cores(count):
            loader = drain(Loader(ours, BATCH, shuffle=True), BATCHES, BATCH)
            # The gap to the floor is smaller than a round's noise, so this takes many rounds.
            rates = race({"shardcat": loader, "decoding alone": partial(floor, count)}, rounds=21)
        compare(f"tiles, {name}", rates, "decoding alone", 0.85)


def time_transforms(corpus: Path, tars: list[str]) -> None:
    """A random crop in Python, which takes the Loader from threads to processes."""
    ours = ManifestDataset(
        all_rows("tiles", corpus / "shards"),
        columns=["jpg"],
        images="tensor",
        transform=lambda row: cropped(row["jpg"]),
    )
    web = shuffled_webdataset(tars).map(cropped)
    sides: dict[str, Iterable[Any]] = {
        "shardcat": Loader(ours, BATCH, shuffle=True, num_workers=2),
        "no workers": Loader(ours, BATCH, shuffle=True),
        "webdataset": DataLoader(web, BATCH, num_workers=2),
    }
    rates = race({name: drain(batches, BATCHES, BATCH) for name, batches in sides.items()})
    compare("tiles, cropped by two workers", rates, "no workers", 0.8)
    compare("tiles, cropped by two workers", rates, "webdataset", None)


def time_filtering(corpus: Path, tars: list[str]) -> None:
    script = baseline("SHARDCAT_BENCH_TILES")
    if script is None:
        return
    catalog = Catalog(scratch("tiles-filtered") / "catalog.duckdb")
    catalog.build(corpus / "shards")
    manifest = catalog.manifest("SELECT sample_id FROM samples WHERE mag = 20", f"{catalog.path}.m")
    ours = Loader(ManifestDataset(manifest, columns=["jpg"], images="tensor"), BATCH, shuffle=True)
    stream = script.OpenPathWds(tars, as_tensor, mag=20.0)

    def theirs(workers: int) -> Callable[[], float]:
        def stacked(items: list[Any]) -> torch.Tensor:
            return torch.stack([item[0][0] for item in items])

        return drain(DataLoader(stream, BATCH, collate_fn=stacked, num_workers=workers), 30, BATCH)

    rates = race({"shardcat": drain(ours, BATCHES, BATCH), **both_ways("the script", theirs)})
    compare("tiles, keeping one in four", rates, "the script", 6)


def time_indexing(corpus: Path, tars: list[str]) -> None:
    def build(workers: int | None) -> int:
        catalog = Catalog(scratch("tiles-build") / "catalog.duckdb")
        return catalog.build(corpus / "shards", workers=workers).rows

    def in_processes() -> int:
        with ProcessPoolExecutor(CORES) as pool:
            return sum(pool.map(read_with_tarfile, ([tar] for tar in tars)))

    rates = race({"shardcat": partial(build, None), "tarfile": in_processes})
    compare("build of tars, two cores", rates, "tarfile", 6)
    with on_cores(1):
        rates = race({"shardcat": partial(build, 1), "tarfile": partial(read_with_tarfile, tars)})
    compare("build of tars, one core", rates, "tarfile", None)


def main() -> None:
    torch.set_num_threads(1)
    corpus = tile_corpus()
    tars = sorted(map(str, corpus.rglob("*.tar")))
    for part in (time_reading, time_transforms, time_filtering, time_indexing):
        part(corpus, tars)


if __name__ == "__main__":
    main()
