"""Train a denoiser on pre-batched protein tensors: a trimmed sub-batch a step."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from catalog import ShardcatError
from catalog.workloads.protein import get_nested_processed_dataloader
from examples import scaffold, synthetic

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


def make_loaders(args: argparse.Namespace, **options: Any) -> dict[str, Any]:
    """The loader `train`, and `valid` if there is something to validate on."""
    corpus, held = scaffold.corpus_of(args, synthetic.write_protein, 128), args.valid_segments
    numbers = sorted(int(path.name) for path in Path(corpus).glob("*/") if path.name.isdecimal())
    is_last_free = len(numbers) > 1 and not (args.segments and args.segments[1] >= numbers[-1])
    if is_last_free and not (held or args.valid):
        held = numbers[-1], numbers[-1]
    is_held = f"coalesce({SEGMENT} BETWEEN {held[0]} AND {held[1]}, false)" if held else "false"
    train = f"NOT {is_held}"
    if args.segments:
        train += f" AND {SEGMENT} BETWEEN {args.segments[0]} AND {args.segments[1]}"
    options |= {"batch_size": args.batch_size, "num_workers": args.workers, "seed": args.seed}
    load = partial(
        get_nested_processed_dataloader, pad_token_id=args.pad_id, work=args.work, **options
    )
    splits = {"train": load(data_dir=corpus, shuffle=True, where=train)}
    if held or args.valid:
        valid = (
            f"{'true' if args.valid else is_held} AND coalesce({EPOCH} < {args.valid_epochs}, true)"
        )
        splits["valid"] = load(data_dir=args.valid or corpus, where=valid, drop_last=False)
    if empty := [name for name, loader in splits.items() if not len(loader)]:
        raise ShardcatError(f"No files are left for {empty[0]}. Check the segments.")
    return splits


class Denoiser(nn.Module):
    """Predicts which residue to delete, from its kind and from how noised the sequence is."""

    def __init__(self, pad_id: int) -> None:
        super().__init__()
        self.pad_id = pad_id
        self.scores = nn.Sequential(nn.Linear(2, 32), nn.GELU(), nn.Linear(32, 128))

    def forward(self, batch: Sequence[torch.Tensor]) -> torch.Tensor:
        """The cross-entropy against the positions' shares of the alignments."""
        _, t, insertions, x_t, log_alignments = batch
        noise = torch.stack([t.float(), insertions.float().log1p()], dim=1)
        logits = self.scores(noise).gather(1, x_t.long())
        padding = x_t == self.pad_id
        wanted = log_alignments.float().masked_fill(padding, -torch.inf).softmax(1).nan_to_num()
        loss: torch.Tensor = -(wanted * logits.masked_fill(padding, -1e9).log_softmax(1)).sum(1)
        return loss.mean()


def main(argv: Sequence[str] | None = None) -> list[float]:
    args = parse(argv)
    with scaffold.ranks(args) as device:
        splits = make_loaders(args, device=device)
        scaffold.say(f"{len(splits['train']):,} sub-batches an epoch")
        model = Denoiser(args.pad_id).to(device)
        steps = ([batch] for batch in splits["train"].endless())
        losses = list(scaffold.train(model, steps, args.steps))
        if loader := splits.get("valid"):
            with torch.no_grad():
                loss = torch.stack([model(batch) for batch in loader]).mean()
            if torch.distributed.is_initialized():
                torch.distributed.all_reduce(loss)
                loss /= torch.distributed.get_world_size()
            scaffold.say(f"validation: loss {loss:.4f} on {len(loader.dataset):,} rows")
        return losses


if __name__ == "__main__":
    scaffold.run(main)
