"""Crops of ImageNet-sized photos in batches of 64, beside DALI on the CPU and webdataset."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import webdataset
from nvidia import dali
from torch.utils.data import DataLoader

from benchmarks.corpora import photo_corpus
from benchmarks.harness import CORES, all_rows, both_ways, compare, drain, race, require
from benchmarks.pillow_peer import pillow_views
from loaders import Image, Loader, ManifestDataset

BATCH, BATCHES, ROUNDS = 64, 50, 9
RANDOM = Image(224, crop="random", flip=0.5)
CENTRE = Image(224, resize=256)
MULTI = [Image(224, crop="random", scale=(0.4, 1), flip=0.5)] * 2
MULTI += [Image(96, crop="random", scale=(0.05, 0.4), flip=0.5)] * 8


def dali_batches(tars: list[str], is_random: bool, shuffle: bool = True) -> Iterator[Any]:
    """They stay DALI's own tensors, which spares it a copy."""
    fn, pipeline = dali.fn, dali.Pipeline(BATCH, CORES, device_id=None, seed=0)
    resize = partial(fn.resize, interp_type=dali.types.INTERP_LINEAR, antialias=True)
    with pipeline:
        jpegs, labels = fn.readers.webdataset(
            paths=tars, ext=["jpg", "cls"], random_shuffle=shuffle
        )
        if is_random:
            crops = fn.decoders.image_random_crop(
                jpegs, random_area=RANDOM.scale, random_aspect_ratio=RANDOM.ratio
            )
            images = fn.flip(resize(crops, size=(224, 224)), horizontal=fn.random.coin_flip())
        else:
            images = fn.crop(resize(fn.decoders.image(jpegs), resize_shorter=256), crop=(224, 224))
        pipeline.set_outputs(images, labels)
    while True:
        yield pipeline.run()


def main() -> None:
    corpus = photo_corpus()
    tars, manifest = sorted(map(str, corpus.glob("*.tar"))), all_rows("photos", corpus)

    def ours(views: Image | list[Image], shuffle: bool = True) -> Loader:
        dataset = ManifestDataset(manifest, columns=["jpg", "cls"], decoders={"jpg": views})
        return Loader(dataset, BATCH, shuffle=shuffle, drop_last=True)

    def web(views: list[Image], batches: int) -> dict[str, Callable[[], float]]:
        rows = webdataset.WebDataset(tars, shardshuffle=False, resampled=True).shuffle(1000)
        loader = partial(DataLoader, rows.map(partial(pillow_views, views)), BATCH)
        return both_ways("webdataset", lambda n: drain(loader(num_workers=n), batches, BATCH))

    theirs = np.array(next(dali_batches(tars, False, shuffle=False))[0].as_tensor())
    mine = next(iter(ours(CENTRE, shuffle=False)))["jpg"].permute(0, 2, 3, 1).numpy()
    # They round the crop's place differently, by up to a pixel.
    require(np.abs(mine.astype(int) - theirs).mean() < 8, "both show the same crops")

    for name, view in ("random crop and flip", RANDOM), ("centre crop", CENTRE):
        sides = {"shardcat": ours(view).endless(), "DALI": dali_batches(tars, view is RANDOM)}
        timed = {side: drain(batches, BATCHES, BATCH) for side, batches in sides.items()}
        rates = race(timed | (web([view], BATCHES // 2) if view is RANDOM else {}), ROUNDS)
        compare(name, rates, "DALI", 1.5 if view is RANDOM else 1.25)
        if view is RANDOM:
            compare(name, rates, "webdataset", 1.8)
    rates = race({"shardcat": drain(ours(MULTI).endless(), 25, BATCH), **web(MULTI, 12)})
    compare("2 views of 224 and 8 of 96", rates, "webdataset", 2)


if __name__ == "__main__":
    main()
