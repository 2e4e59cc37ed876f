"""224-pixel JPEGs from tars to uint8 batches of 64, and indexing those tars."""

import io
import json
import os
import tarfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import litdata
import numpy as np
import simplejpeg
import torch
import webdataset
from PIL import Image
from torch.utils.data import DataLoader

from benchmarks import litdata_peer
from benchmarks.corpora import tile_corpus
from benchmarks.harness import all_rows, baseline, compare, drain, prepared, race, require, scratch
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
    return webdataset.WebDataset(tars, shardshuffle=100).shuffle(1000).map(with_pillow)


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
    streaming = litdata.StreamingDataset(str(converted), shuffle=True, transform=with_simplejpeg)
    web = shuffled_webdataset(tars)
    rates = race(
        {
            "shardcat": drain(Loader(ours, BATCH, shuffle=True), BATCHES, BATCH),
            "two workers": drain(Loader(ours, BATCH, shuffle=True, num_workers=2), BATCHES, BATCH),
            "webdataset": drain(DataLoader(web, BATCH), BATCHES // 2, BATCH),
            "LitData": drain(
                litdata.StreamingDataLoader(streaming, batch_size=BATCH), BATCHES // 2, BATCH
            ),
        }
    )
    for peer, target in (("webdataset", 4), ("LitData", 1.5)):
        compare("tiles, two cores", rates, peer, target)
    compare("tiles, two workers", rates, "shardcat", 0.8, ours="two workers")

    cores = sorted(os.sched_getaffinity(0))
    for count, name in ((2, "two cores"), (1, "one core")):
        os.sched_setaffinity(0, cores[:count])
        loader = drain(Loader(ours, BATCH, shuffle=True), BATCHES, BATCH)
        # The gap to the floor is smaller than a round's noise, so this takes many rounds.
        rates = race({"shardcat": loader, "decoding alone": partial(floor, count)}, rounds=21)
        compare(f"tiles, {name}", rates, "decoding alone", 0.85)
    os.sched_setaffinity(0, cores)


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
    theirs = DataLoader(
        stream, BATCH, collate_fn=lambda items: torch.stack([i[0][0] for i in items])
    )
    rates = race({"shardcat": drain(ours, BATCHES, BATCH), "the script": drain(theirs, 10, BATCH)})
    compare("tiles, keeping one in four", rates, "the script", 6)


def time_indexing(corpus: Path, tars: list[str]) -> None:
    def build(workers: int | None) -> int:
        catalog = Catalog(scratch("tiles-build") / "catalog.duckdb")
        return catalog.build(corpus / "shards", workers=workers).rows

    sides = {"shardcat": partial(build, None), "one thread": partial(build, 1)}
    rates = race(sides | {"tarfile": partial(read_with_tarfile, tars)})
    compare("build of tars", rates, "tarfile", 6)
    compare("build of tars, one thread", rates, "tarfile", None, ours="one thread")


def main() -> None:
    torch.set_num_threads(1)
    corpus = tile_corpus()
    tars = sorted(map(str, corpus.rglob("*.tar")))
    for part in (time_reading, time_transforms, time_filtering, time_indexing):
        part(corpus, tars)


if __name__ == "__main__":
    main()
