"""What the examples share: their common flags, a folder to work in, and a training loop."""

import argparse
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from loaders import ShardcatError

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


def parser(about: str | None, batch_size: int) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=about)
    flags.add_argument("corpus", nargs="?", help="default: a small made-up one")
    flags.add_argument("--steps", type=int, default=20, help="optimizer steps")
    flags.add_argument("--batch-size", type=int, default=batch_size, help="rows on each rank")
    flags.add_argument("--workers", type=int, default=0, help="loader workers")
    flags.add_argument("--seed", type=int, default=0)
    flags.add_argument("--device", help="default: this rank's GPU, if there is one")
    flags.add_argument("--work", type=Path, help="folder for the catalog and the manifests")
    return flags


def digest(*parts: object) -> str:
    """A short file name that keeps runs with different inputs apart."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def work_folder(given: Path | None, example: str, corpus: object) -> Path:
    """`given`, else a folder in the user's cache that is the same for this corpus on each run."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    name = f"{example}-{digest(corpus and os.path.abspath(str(corpus)))}"
    folder = (given or cache / "shardcat-examples" / name).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def made_up(work: Path, write: Callable[[Path, int, int], None], rows: int) -> Path:
    """A corpus of six shards under `work`, written whole on the first run."""
    if not (work / "corpus").exists():
        with tempfile.TemporaryDirectory(dir=work) as scratch:
            write(Path(scratch, "corpus"), 6, rows)
            Path(scratch, "corpus").rename(work / "corpus")
    return work / "corpus"


def say(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(message, flush=True)


def run(main: Callable[[], object]) -> None:
    """Call `main`, and turn a user's mistake into a message."""
    try:
        main()
    except ShardcatError as error:
        sys.exit(f"Error: {error}")


# torch is imported where it is used, because web.py trains nothing and should not wait for it.


@contextmanager
def ranks(args: argparse.Namespace) -> Iterator["torch.device"]:
    """Seed torch, join the other ranks if torchrun started some, and give this one's device."""
    import torch

    gpu = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    device = torch.device(args.device or (gpu if torch.cuda.is_available() else "cpu"))
    torch.manual_seed(args.seed)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    if several := int(os.environ.get("WORLD_SIZE", 1)) > 1:
        torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        if several:
            torch.distributed.destroy_process_group()


def once(prepare: Callable[[], T]) -> T:
    """Call `prepare` on the first rank alone, and give every rank its result."""
    import torch.distributed as dist

    if not dist.is_initialized():
        return prepare()
    box: list[Any] = [prepare() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(box)
    result: T = box[0]
    return result


def corpus_of(args: argparse.Namespace, write: Callable[[Path, int, int], None], rows: int) -> str:
    """The corpus that the flags name, or else a made-up one."""
    name = getattr(write, "func", write).__name__.removeprefix("write_")
    return str(
        args.corpus or once(lambda: made_up(work_folder(args.work, name, None), write, rows))
    )


def train(
    model: "torch.nn.Module",
    steps: Iterable[Sequence[Any]],
    count: int,
    optimizer: "torch.optim.Optimizer | None" = None,
    done: int = 0,
) -> Iterator[float]:
    """Take `count` steps and yield their losses. A step is some batches; `model(batch)` a loss."""
    import torch

    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 3e-3)
    if torch.distributed.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    for step, batches in enumerate(islice(steps, count), done + 1):
        optimizer.zero_grad()
        total = 0.0
        for batch in batches:
            loss = model(batch) / len(batches)
            loss.backward()
            total += loss.item()
        optimizer.step()
        say(f"step {step}: loss {total:.4f}")
        yield total


def letters(texts: Iterable[str], most: int = 256) -> "torch.Tensor":
    """Texts as rows of their first UTF-8 bytes, each closed by a newline and padded with 0."""
    import torch

    rows = [torch.tensor([*text.encode()[:most], 10]) for text in texts]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def pixels(images: Iterable[Any], side: int = 32) -> "torch.Tensor":
    """PIL images as one float tensor from -1 to 1, shaped NCHW."""
    import numpy as np
    import torch

    stacked = np.stack([np.asarray(image.resize((side, side))) for image in images])
    return torch.from_numpy(stacked).permute(0, 3, 1, 2) / 127.5 - 1


def image_encoder(width: int) -> "torch.nn.Module":
    """A small network from `pixels` to a vector."""
    from torch import nn

    patches = nn.Conv2d(3, 16, 8, stride=8)
    return nn.Sequential(patches, nn.GELU(), nn.Flatten(), nn.Linear(16 * 4 * 4, width))
