"""Train ResNet-50 and ViT-S in bf16 on four cores, beside a batch already on the card.

The images are tiles as they are, and random crops of photos.
It needs a GPU, torchvision and torchcodec, so `make bench` leaves it out:
`python -m benchmarks.gpu`.
"""

import os
import tarfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice, repeat
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks.corpora import photo_corpus, tile_corpus
from benchmarks.harness import all_rows, compare, drain, race, require
from loaders import Image, Loader, ManifestDataset
from loaders.media.images import decode_with_pillow

BATCH, STEPS, CORES = 256, 60, 4


class Tars(IterableDataset[dict[str, torch.Tensor]]):
    """The usual hand-written loader: tarfile and Pillow, with the shards split among workers."""

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        from torchvision.transforms.functional import pil_to_tensor

        worker = get_worker_info()
        while True:
            for path in self.paths[worker.id :: worker.num_workers] if worker else self.paths:
                with tarfile.open(path) as archive:
                    files = (archive.extractfile(m) for m in archive if m.name.endswith(".jpg"))
                    yield from (
                        {"jpg": pil_to_tensor(decode_with_pillow(f.read()))} for f in files if f
                    )


def trainer(model: torch.nn.Module, batches: Iterable[Any]) -> Callable[[], float]:
    optimizer, stream = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9), iter(batches)
    labels = torch.arange(BATCH, device="cuda")

    def train() -> float:
        for batch in islice(stream, STEPS):
            images = (
                batch["jpg"].cuda(non_blocking=True).contiguous(memory_format=torch.channels_last)
            )
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(images / 255), labels)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
        torch.cuda.synchronize()
        return STEPS * BATCH

    return train


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    from torchvision import models

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = True
    corpus = tile_corpus()
    dataset = ManifestDataset(all_rows("gpu", corpus / "shards"), columns=["jpg"], images="tensor")
    loader = partial(Loader, dataset, BATCH, shuffle=True, drop_last=True, device="cuda")
    ready, decoded = next(iter(loader())), next(iter(loader(decode="gpu")))
    require(bool((ready["jpg"].float() - decoded["jpg"]).abs().mean() < 4), "both decoders agree")
    tars = Tars(sorted(map(str, corpus.rglob("*.tar"))))
    crop = {"jpg": Image(224, crop="random", flip=0.5)}
    photos = ManifestDataset(all_rows("gpu_photos", photo_corpus()), columns=["jpg"], decoders=crop)
    crops = partial(Loader, photos, BATCH, shuffle=True, drop_last=True, device="cuda")
    print(torch.cuda.get_device_name())

    def feeds() -> dict[str, Iterable[Any]]:
        return {
            "shardcat": loader().endless(),
            "decode=gpu": loader(decode="gpu").endless(),
            "crops": crops().endless(),
            "crops, decode=gpu": crops(decode="gpu").endless(),
            "tarfile and Pillow": DataLoader(tars, BATCH, num_workers=CORES, pin_memory=True),
        }

    rates = race({side: drain(batches, STEPS, BATCH) for side, batches in feeds().items()}, 3)
    for side in list(rates)[:-1]:
        compare(f"no model, {side}", rates, "tarfile and Pillow", None, ours=side)
    for name, network in (
        ("ResNet-50", models.resnet50()),
        ("ViT-S", models.VisionTransformer(224, 16, 12, 6, 384, 1536)),
    ):
        model = network.to("cuda", memory_format=torch.channels_last)
        sides = {"a batch on the card": repeat(ready), **feeds()}
        rates = race({side: trainer(model, batches) for side, batches in sides.items()}, 3)
        for side in list(sides)[1:]:
            target = None if "tarfile" in side else 0.97
            compare(f"{name}, {side}", rates, "a batch on the card", target, ours=side)


if __name__ == "__main__":
    main()
