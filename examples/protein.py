"""Train a denoiser on pre-batched protein tensors: one file a step, in trimmed sub-batches."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import loaders
from catalog import Catalog
from examples import scaffold, synthetic

Batch = dict[str, Any]

TENSORS = ("x", "t", "S", "x_t", "log_alignments")
# Each is NULL for a file whose path does not have it.
SEGMENT = r"try_cast(regexp_extract(shard, '^(\d+)/', 1) AS INTEGER)"
EPOCH = r"try_cast(regexp_extract(shard, 'epoch_(\d+)[^/]*$', 1) AS INTEGER)"


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    flags = scaffold.parser(__doc__, batch_size=64)
    span: dict[str, Any] = {"type": int, "nargs": 2, "metavar": ("FIRST", "LAST")}
    flags.add_argument("--segments", **span, help="to train on; default: all the others")
    flags.add_argument("--valid-segments", **span, help="default: the last, if it is free")
    flags.add_argument("--valid", type=Path, help="a folder to validate on instead")
    flags.add_argument("--valid-epochs", type=int, default=1, help="keep epoch_NN below this")
    flags.add_argument("--pad-id", type=int, default=1)
    return flags.parse_args(argv)


def choose(args: argparse.Namespace) -> dict[str, Path]:
    """The manifest `train`, and `valid` if there is something to validate on."""
    work = scaffold.work_folder(args.work, "protein", args.corpus)
    corpus = Path(args.corpus or scaffold.made_up(work, synthetic.write_protein, 128))
    cat = Catalog(work / "catalog.duckdb")
    cat.build(corpus, name="train", format="pt", columns=TENSORS, replace=True)
    held, valid = args.valid_segments, None
    if args.valid:
        cat.build(args.valid, name="valid", format="pt", columns=TENSORS, replace=True)
        valid = "by_dataset.valid WHERE true"
    elif not held:
        span = f"SELECT min({SEGMENT}), max({SEGMENT}) FROM shards WHERE dataset = 'train'"
        first, last = (column[0].as_py() for column in cat.query(span).columns)
        if first != last and not (args.segments and args.segments[1] >= last):
            held = last, last
    train = "by_dataset.train WHERE true"
    if args.segments:
        train += f" AND {SEGMENT} BETWEEN {args.segments[0]} AND {args.segments[1]}"
    if held:
        is_held = f"coalesce({SEGMENT} BETWEEN {held[0]} AND {held[1]}, false)"
        train, valid = f"{train} AND NOT {is_held}", valid or f"by_dataset.train WHERE {is_held}"
    splits = {"train": train}
    if valid:
        splits["valid"] = f"{valid} AND coalesce({EPOCH} < {args.valid_epochs}, true)"
    paths = {name: work / f"{name}-{scaffold.digest(splits[name])}.manifest" for name in splits}
    for name, rows in splits.items():
        cat.manifest(f"SELECT sample_id FROM {rows}", paths[name])
    return paths


def make_loader(
    manifest: Path, args: argparse.Namespace, shuffle: bool, **options: Any
) -> loaders.Loader:
    """Sub-batches of one file each. A batch has the five tensors by name, and `shard`."""
    return loaders.Loader(
        loaders.ManifestDataset(manifest, columns=[*TENSORS, "shard"]),
        args.batch_size,
        shuffle=loaders.Shards() if shuffle else False,
        seed=args.seed,
        batching=loaders.GroupBy("shard", interleave=False),
        collate_fn=loaders.TrimPadding(args.pad_id, {"x": [], "x_t": ["log_alignments"]}),
        num_workers=args.workers,
        **options,
    )


def files_of(loader: loaders.Loader) -> Iterator[list[Batch]]:
    """This rank's sub-batches of each file, epoch after epoch."""
    while True:
        for _, batches in groupby(loader, lambda batch: batch["shard"][0]):
            yield list(batches)


class Denoiser(nn.Module):
    """Predicts which residue to delete, from its kind and from how noised the sequence is."""

    def __init__(self, pad_id: int) -> None:
        super().__init__()
        self.pad_id = pad_id
        self.scores = nn.Sequential(nn.Linear(2, 32), nn.GELU(), nn.Linear(32, 128))

    def forward(self, batch: Batch) -> torch.Tensor:
        """The cross-entropy against the positions' shares of the alignments."""
        _, t, insertions, x_t, log_alignments = (batch[name] for name in TENSORS)
        noise = torch.stack([t.float(), insertions.float().log1p()], dim=1)
        logits = self.scores(noise).gather(1, x_t.long())
        padding = x_t == self.pad_id
        wanted = log_alignments.float().masked_fill(padding, -torch.inf).softmax(1).nan_to_num()
        losses = -(wanted * logits.masked_fill(padding, -1e9).log_softmax(1)).sum(1)
        # A rank that a short file left with nothing repeats a row, which must not count twice.
        loss: torch.Tensor = (losses * ~batch.get("is_padding", torch.tensor(False))).mean()
        return loss


def main(argv: Sequence[str] | None = None) -> list[float]:
    args = parse(argv)
    with scaffold.ranks(args) as device:
        manifests = scaffold.once(lambda: choose(args))
        loader = make_loader(manifests["train"], args, shuffle=True, device=device)
        scaffold.say(f"{len(loader):,} sub-batches an epoch from {manifests['train']}")
        model = Denoiser(args.pad_id).to(device)
        losses = list(scaffold.train(model, files_of(loader), args.steps))
        if "valid" in manifests:
            loader = make_loader(manifests["valid"], args, shuffle=False, device=device)
            with torch.no_grad():
                loss = torch.stack([model(batch) for batch in loader]).mean()
            if torch.distributed.is_initialized():
                torch.distributed.all_reduce(loss)
                loss /= torch.distributed.get_world_size()
            scaffold.say(f"validation: loss {loss:.4f} on {len(loader.dataset):,} rows")
        return losses


if __name__ == "__main__":
    scaffold.run(main)
