"""Self-distil an encoder on two crops of each pathology tile, from an endless resumable stream."""

import argparse
import copy
import glob
import random
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import loaders
from catalog import Catalog, ShardcatError
from examples import scaffold, synthetic

Item = tuple[tuple[Any, None], str]

COLUMNS = {"openpath": ["jpg", "key"], "parquet": ["image_bytes", "slide_path", "x", "y"]}
USAGE = "a folder, openpath:glob=A,B[:split=FILE][:mag=20] or parquet:glob=A"


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    flags = scaffold.parser(f"{__doc__} The corpus is {USAGE}.", batch_size=64)
    order = flags.add_mutually_exclusive_group()
    order.add_argument("--stream", type=int, metavar="WINDOW", help="for cold or remote storage")
    order.add_argument(
        "--blocks", type=int, nargs=2, metavar=("ROWS", "WINDOW"), help="runs of ROWS tiles"
    )
    flags.add_argument("--lanes", type=int, default=1, help="with --stream: one for each machine")
    flags.add_argument("--skip-bad", action="store_true", help="go on without damaged shards")
    flags.add_argument("--checkpoint", type=Path, help="resume from this file, and save to it")
    flags.add_argument("--save-every", type=int, default=100, help="steps between checkpoints")
    return flags.parse_args(argv)


def understand(corpus: str) -> tuple[str, list[str], dict[str, str]]:
    """The kind, the globs and the filters of a dataset string or a folder."""
    if (folder := Path(corpus)).is_dir():
        split, everywhere = folder / "train_slides.txt", f"{glob.escape(corpus)}/**/*"
        if any(folder.rglob("*.parquet")) and not any(folder.rglob("*.tar")):
            return "parquet", [f"{everywhere}.parquet"], {}
        return "openpath", [f"{everywhere}.tar"], {"split": str(split)} if split.exists() else {}
    kind, _, rest = corpus.partition(":")
    if kind == "parquet":
        return kind, [rest.removeprefix("glob=")], {}
    fields = dict(field.partition("=")[::2] for field in rest.split(":") if field)
    if kind != "openpath" or not {"glob"} <= fields.keys() <= {"glob", "split", "mag"}:
        raise ShardcatError(f"The corpus is {corpus!r}. Give {USAGE}.")
    if fields.get("mag") and not fields["mag"].replace(".", "", 1).isdecimal():
        raise ShardcatError(f"mag is {fields['mag']!r}. Give a number, such as 20.")
    return kind, fields.pop("glob").split(","), fields


def choose(args: argparse.Namespace) -> tuple[str, Path]:
    """The kind of corpus, and the manifest of its tiles that pass the filters."""
    corpus = args.corpus
    if corpus is None:
        home = scaffold.work_folder(args.work, "tiles", None)
        corpus = str(scaffold.made_up(home, partial(synthetic.write_tiles, side=64), 100))
    kind, patterns, filters = understand(corpus)
    # The catalog belongs to the globs, so that another split or magnification scans nothing.
    work = scaffold.work_folder(args.work, "tiles", args.corpus and ",".join(patterns))
    globs = [pattern for pattern in patterns if any(glob.iglob(pattern, recursive=True))]
    if not globs:
        raise ShardcatError(f"No shards match {','.join(patterns)}. Check the path.")
    cat, key_split = Catalog(work / "catalog.duckdb"), "last" if kind == "openpath" else None
    cat.build(globs, name="tiles", key_split=key_split, skip_bad=args.skip_bad, replace=True)
    sql, tables = "SELECT sample_id FROM by_dataset.tiles", {}
    if kind == "openpath":
        sql += " WHERE jpg_length IS NOT NULL AND json_length IS NOT NULL"
    if filters.get("split"):
        sql += " AND wsi_id::VARCHAR IN (SELECT value FROM split)"
        tables["split"] = filters["split"]
    if filters.get("mag"):
        sql += f" AND mag = {filters['mag']}"
    path = work / f"{scaffold.digest(corpus)}.manifest"
    return kind, Path(cat.manifest(sql, path, with_=tables))


def as_item(transform: Callable[[Image.Image], Any], row: dict[str, Any]) -> Item:
    if "jpg" in row:
        return (transform(row["jpg"]), None), row["key"]
    return (transform(row["image_bytes"]), None), f"{row['slide_path']}_{row['x']}_{row['y']}"


def two_crops(tile: Image.Image) -> torch.Tensor:
    """The Loader seeds `random` for each step, so a resumed run gets the same crops."""
    crops = []
    for _ in range(2):
        side = max(1, round(min(tile.size) * random.uniform(0.5, 1)))
        left, top = (random.randint(0, extent - side) for extent in tile.size)
        crops.append(tile.crop((left, top, left + side, top + side)))
    return scaffold.pixels(crops)


def collate(items: list[Item]) -> torch.Tensor:
    """All first crops, and all second crops."""
    return torch.stack([crops for (crops, _), _ in items], dim=1)


def make_loader(
    kind: str,
    manifest: Path,
    args: argparse.Namespace,
    transform: Callable[[Image.Image], Any] = two_crops,
    **options: Any,
) -> loaders.Loader:
    """Full batches of `((transform(image), None), key)`. Undecodable tiles give way to others."""
    item = partial(as_item, transform)
    shuffle: bool | loaders.Blocks = loaders.Blocks(*args.blocks) if args.blocks else True
    return loaders.Loader(
        loaders.ManifestDataset(manifest, columns=COLUMNS[kind], transform=item),
        args.batch_size,
        shuffle=loaders.Stream(args.stream, args.lanes) if args.stream else shuffle,
        seed=args.seed,
        drop_last=True,
        num_workers=args.workers,
        on_error="replace",
        **options,
    )


class Dino(nn.Module):
    """The student must give, from one crop, what a slowly moving teacher gives from the other."""

    centre: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.student = scaffold.image_encoder(128)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.register_buffer("centre", torch.zeros(128))

    def forward(self, crops: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            for slow, fast in zip(
                self.teacher.parameters(), self.student.parameters(), strict=True
            ):
                slow.lerp_(fast, 0.01)
            taught = self.teacher(crops.flip(0).flatten(0, 1))
            targets = ((taught - self.centre) / 0.04).softmax(1)
            self.centre.lerp_(taught.mean(0), 0.1)
        return nn.functional.cross_entropy(self.student(crops.flatten(0, 1)) / 0.1, targets)


def save(path: Path, step: int, parts: dict[str, Any]) -> None:
    scratch = path.with_name(f"{path.name}.partial")
    torch.save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, scratch)
    scratch.replace(path)


def main(argv: Sequence[str] | None = None) -> list[float]:
    args = parse(argv)
    with scaffold.ranks(args) as device:
        kind, manifest = scaffold.once(lambda: choose(args))
        loader = make_loader(kind, manifest, args, collate_fn=collate, device=device)
        scaffold.say(f"{len(loader.dataset):,} tiles in {manifest}")
        model = Dino().to(device)
        optimizer = torch.optim.AdamW(model.student.parameters(), 1e-3)
        parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "loader": loader}
        done, losses = 0, []
        if args.checkpoint and args.checkpoint.exists():
            saved = torch.load(args.checkpoint, map_location="cpu")
            done = saved["step"]
            for name, part in parts.items():
                part.load_state_dict(saved[name])
        steps = ([crops] for crops in loader.endless())
        for loss in scaffold.train(model, steps, args.steps, optimizer, done):
            losses.append(loss)
            if args.checkpoint and (len(losses) == args.steps or not len(losses) % args.save_every):
                scaffold.once(lambda: save(args.checkpoint, done + len(losses), parts))
        return losses


if __name__ == "__main__":
    scaffold.run(main)
