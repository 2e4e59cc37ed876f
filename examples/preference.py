"""Tune a small image-to-text model on a mixture of TSV sources (SFT) and on answer pairs (DPO)."""

import argparse
import json
import sys
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import loaders
from catalog import Catalog, ShardcatError
from examples import scaffold, synthetic

Item = dict[str, Any]

CELLS = ("name", "image", "text", "origin_dataset", "origin_split", "idx", "image_path")
LOGPS = [f"ref_{who}_{what}logp" for who in ("win", "rej") for what in ("", "avg_", "per_token_")]
CHUNKED_FROM = 50_000_000


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    flags = scaffold.parser(__doc__, batch_size=16)
    flags.add_argument("--weights", nargs="+", metavar="SOURCE=N", help="default: 1 for each")
    order = flags.add_mutually_exclusive_group()
    order.add_argument("--stream", type=int, metavar="WINDOW", help="for cold or remote storage")
    order.add_argument("--chunk", type=int, help="shuffle the mixture in chunks of N rows")
    flags.add_argument("--lanes", type=int, default=1, help="with --stream: one for each machine")
    flags.add_argument("--reference", default="distilbert/distilgpt2", help="fills missing logps")
    flags.add_argument("--beta", type=float, default=0.1, help="DPO's temperature")
    args = flags.parse_args(argv)
    given = [entry.partition("=")[::2] for entry in args.weights or ()]
    if not all(weight.isdecimal() for _, weight in given):
        flags.error("--weights takes whole numbers, as in captions=3 vqa=1")
    args.weights = {source: int(weight) for source, weight in given}
    return args


def human(text: str) -> Item:
    return {"from": "human", "value": f"<image>\n{text}"}


def gpt(text: str) -> Item:
    return {"from": "gpt", "value": text}


def describe(turn: Item) -> list[Item]:
    return [human(turn["question"]), gpt(turn["answer"])]


def answer_briefly(turn: Item) -> list[Item]:
    return [human(f"{turn['question']} Answer briefly."), gpt(turn["answer"])]


PROCESSORS = {"captions": describe, "vqa": answer_briefly}
"""For each source, how its JSON cell becomes a conversation. Others get `describe`."""


def basics(row: Item) -> Item:
    origin = {name: row[name] for name in ("origin_dataset", "origin_split")}
    origin |= {"origin_idx": row["idx"], "image_id": row["image_path"]}
    return {"image": row["image"], "idx": row["idx"], "metainfo": origin}


def sft_item(row: Item) -> Item:
    process = PROCESSORS.get(row["component"], describe)
    return basics(row) | {"conversations": process(json.loads(row["text"]))}


def pair_item(row: Item) -> Item:
    logps = json.loads(row.get("logps") or row["computed_logps"])
    values = logps["logps"] if isinstance(logps, dict) else logps
    turns = {name: gpt(row[name]) for name in ("chosen", "rejected")}
    turns["question"] = human(row["question"])
    return basics(row) | turns | dict(zip(LOGPS, values, strict=True))


def make_item(kind: str, row: Item) -> Item:
    try:
        return sft_item(row) if kind == "sft" else pair_item(row)
    except (ValueError, KeyError, TypeError) as error:
        # To the Loader, a ShardcatError marks a bad row, which it replaces.
        raise ShardcatError(f"It cannot be made into an item: {error!r}.") from error


@cache
def language_model(name: str, device: str) -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model: Any = AutoModelForCausalLM.from_pretrained(name)
    return AutoTokenizer.from_pretrained(name), model.to(device).eval()


@torch.inference_mode()
def score_answers(name: str, device: torch.device, batch: pa.RecordBatch) -> list[str | None]:
    """For each row that has no `logps`, the same JSON from the language model `name`."""

    def score(question: str, answer: str) -> list[Any]:
        tokenizer, model = language_model(name, str(device))
        most = tokenizer.model_max_length // 2
        prompt = tokenizer.encode(f"{question}\n")[-most:]
        reply = tokenizer.encode(answer, add_special_tokens=False)[:most]
        ids = torch.tensor(prompt + reply, device=device)
        logits = model(ids[None]).logits[0, len(prompt) - 1 : -1]
        each = -nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none")
        return [each.sum().item(), each.sum().item() / max(len(each), 1), each.tolist()]

    return [
        None
        if row.get("logps")
        else json.dumps([v for a in ("chosen", "rejected") for v in score(row["question"], row[a])])
        for row in batch.drop_columns("image").to_pylist()
    ]


def mix_sources(cat: Catalog, corpus: Path, weights: dict[str, int], work: Path) -> Path:
    """A manifest in which each cycle of sum(weights) rows holds each source's weight of rows."""
    parts = {}
    for source, weight in weights.items():
        name, blobs = f"tsv_{scaffold.digest(source)}", ("image", "text")
        cat.build(corpus / source / "*.tsv", name=name, columns=CELLS, base64=blobs, replace=True)
        rows = f"SELECT sample_id FROM by_dataset.{name}"
        parts[Path(cat.manifest(rows, work / "sources" / f"{source}.manifest"))] = weight
    return Path(cat.mix(parts, work / f"sft-{scaffold.digest(weights)}.manifest"))


def list_pairs(cat: Catalog, corpus: Path, reference: str, device: torch.device) -> Path:
    """A manifest of all pairs. Any `logps` that they lack are computed, on the first run only."""
    scored = "**/*logp*.parquet"
    files = corpus / (scored if any(corpus.glob(scored)) else "**/*.parquet")
    cat.build(files, name="pairs", replace=True)
    # A long text is in SQL only as its length.
    columns = cat.query("FROM by_dataset.pairs LIMIT 0").column_names
    stored = next((name for name in ("logps", "logps_length") if name in columns), "NULL")
    if cat.query(f"FROM by_dataset.pairs WHERE {stored} IS NULL LIMIT 1"):
        scorer = partial(score_answers, reference, device)
        cat.annotate("pairs", function=scorer, as_="computed_logps", workers=1)
    path = cat.path.parent / f"pairs-{scaffold.digest(reference)}.manifest"
    return Path(cat.manifest("SELECT sample_id FROM by_dataset.pairs", path))


def choose(args: argparse.Namespace, device: torch.device) -> dict[str, Path]:
    """The manifests `sft` and `dpo`, or whichever of them the corpus has data for."""
    work = scaffold.work_folder(args.work, "preference", args.corpus)
    corpus = Path(args.corpus or scaffold.made_up(work, synthetic.write_preference, 32))
    cat, manifests = Catalog(work / "catalog.duckdb"), {}
    found = {path.parent.name: 1 for path in sorted(corpus.glob("*/*.tsv"))}
    if weights := args.weights or found:
        manifests["sft"] = mix_sources(cat, corpus, weights, work)
    if any(corpus.glob("**/*.parquet")):
        manifests["dpo"] = list_pairs(cat, corpus, args.reference, device)
    if not manifests:
        raise ShardcatError(f"{corpus} has no SOURCE/*.tsv and no Parquet pairs. Check the path.")
    return manifests


def make_loader(
    kind: str, manifest: Path, args: argparse.Namespace, **options: Any
) -> loaders.Loader:
    dataset = loaders.ManifestDataset(manifest, transform=partial(make_item, kind))
    chunk = args.chunk or (5000 if len(dataset) >= CHUNKED_FROM else None)
    shuffle: bool | loaders.Blocks = loaders.Blocks(chunk, window=1) if chunk else True
    return loaders.Loader(
        dataset,
        args.batch_size,
        shuffle=loaders.Stream(args.stream, args.lanes) if args.stream else shuffle,
        seed=args.seed,
        num_workers=args.workers,
        on_error="replace",
        **options,
    )


def collate(items: list[Item]) -> dict[str, torch.Tensor]:
    """Pairs become twice as many rows: all the chosen answers, and then the rejected ones."""
    if "conversations" in items[0]:
        rows, batch = [(item["image"], *item["conversations"]) for item in items], {}
    else:
        rows = [(i["image"], i["question"], i[a]) for a in ("chosen", "rejected") for i in items]
        logps = [[item[f"ref_{who}_logp"] for item in items] for who in ("win", "rej")]
        batch = {"reference": torch.tensor(logps)}
    images, questions, answers = zip(*rows, strict=True)
    return batch | {
        "images": scaffold.pixels(images),
        "questions": scaffold.letters(turn["value"] for turn in questions),
        "answers": scaffold.letters(turn["value"] for turn in answers),
    }


class Policy(nn.Module):
    """Writes an answer byte by byte, starting from the image and the question."""

    def __init__(self, beta: float) -> None:
        super().__init__()
        self.beta, self.see = beta, scaffold.image_encoder(64)
        self.read, self.embed = nn.EmbeddingBag(256, 64, padding_idx=0), nn.Embedding(256, 64)
        self.write, self.head = nn.GRU(64, 64, batch_first=True), nn.Linear(64, 256)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """The DPO loss of pairs, or else the mean negative log-likelihood of a byte."""
        start, answers = self.see(batch["images"]) + self.read(batch["questions"]), batch["answers"]
        states, _ = self.write(self.embed(nn.functional.pad(answers, (1, -1))), start[None])
        logits = self.head(states).transpose(1, 2)
        surprise = nn.functional.cross_entropy(logits, answers, ignore_index=0, reduction="none")
        if "reference" not in batch:
            return surprise.sum() / answers.count_nonzero()
        win, lose = -surprise.sum(1).view(2, -1) - batch["reference"]
        return -nn.functional.logsigmoid(self.beta * (win - lose)).mean()


def main(argv: Sequence[str] | None = None) -> list[float]:
    args = parse(argv)
    with scaffold.ranks(args) as device:
        streams = []
        for kind, manifest in scaffold.once(lambda: choose(args, device)).items():
            loader = make_loader(kind, manifest, args, collate_fn=collate, device=device)
            scaffold.say(f"{kind}: {len(loader.dataset):,} rows in {manifest}")
            streams.append(loader.endless())
        steps = zip(*streams, strict=True)
        return list(scaffold.train(Policy(args.beta).to(device), steps, args.steps))


if __name__ == "__main__":
    scaffold.run(main)
