"""Preference pairs, with a reference model's log-probabilities."""

import io
import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from PIL import Image

import loaders
from catalog.workloads._work import PathLike, Work, absolute

Item = dict[str, Any]
Score = Callable[..., Sequence[Sequence[Any]]]

_HUB = "hf://datasets/openbmb/RLAIF-V-Dataset/*.parquet"
_LOGPS = [f"ref_{who}_{what}logp" for who in ("win", "rej") for what in ("", "avg_", "per_token_")]
_COMPUTED = "computed_logps"


def bytes_to_PIL_image(img_buffer: bytes) -> Image.Image:
    """As it is stored: a turn by EXIF would give other pixels than the `logps` describe."""
    return Image.open(io.BytesIO(img_buffer)).convert("RGB")


class RLAIFVDataset(loaders.ManifestDataset):
    """The pairs of `data_dir`, in an order that `seed` draws.

    For pairs with no `logps`, `score(items, reference_model=..., tokenizer=..., ...)` is given
    the arguments after `data_dir`, and returns six values for each item. Ranks share that work.
    """

    def __init__(
        self,
        data_dir: PathLike,
        reference_model: Any = None,
        tokenizer: Any = None,
        image_token_len: int | None = None,
        img_processor: Any = None,
        use_im_start_end: bool = True,
        is_llava15: bool = False,
        *,
        score: Score | None = None,
        pairs: PathLike | None = None,
        seed: int = 0,
        work: PathLike | None = None,
    ) -> None:
        self.data_path = data_dir
        folder = Path(absolute(data_dir))
        found = (f"{folder}/{p}" for p in ("*logp*.parquet", "*.parquet") if any(folder.glob(p)))
        files = absolute(pairs) if pairs else next(found, _HUB)
        if files == _HUB and score is None:
            raise loaders.ShardcatError(
                f"{folder} has no Parquet files. Check the path, or pass score= to compute the "
                "log-probabilities of the hub's pairs."
            )
        home = Work(work, "pairs", files)
        home.catalog.build(files, name="pairs", format="parquet", prune=True)
        if missing := _count_unscored(home):
            if score is None:
                raise loaders.ShardcatError(
                    f"{missing:,} pairs in {files} have no logps. Pass score=, a function that "
                    "computes them with the reference model."
                )
            model = {"reference_model": reference_model, "tokenizer": tokenizer}
            model |= {"image_token_len": image_token_len, "img_processor": img_processor}
            model |= {"use_im_start_end": use_im_start_end, "is_llava15": is_llava15}
            scorer = partial(_score_rows, partial(score, **model))
            home.catalog.annotate("pairs", function=scorer, as_=_COMPUTED, workers=1, batch_size=32)
        order = f"uniform(draw_key, {int(seed)})"
        manifest = home.manifest(f"SELECT sample_id FROM by_dataset.pairs ORDER BY {order}")
        super().__init__(manifest, images="bytes", transform=_scored_item)


def _count_unscored(home: Work) -> int:
    names = {f"{name}{end}" for name in ("logps", _COMPUTED) for end in ("", "_length")}
    lacks = [f"{name} IS NULL" for name in home.columns("pairs") if name in names] or ["true"]
    sql = f"SELECT count(*) FROM by_dataset.pairs WHERE {' AND '.join(lacks)}"
    return int(home.catalog.query(sql)[0][0].as_py())


def _score_rows(score: Score, batch: pa.RecordBatch) -> pa.Array:
    rows = batch.to_pylist()
    todo = [at for at, row in enumerate(rows) if row.get("logps") is None]
    scores = score([_item(rows[at]) for at in todo]) if todo else []
    if len(scores) != len(todo) or any(len(values) != len(_LOGPS) for values in scores):
        raise loaders.ShardcatError(f"score must return, for each item, {', '.join(_LOGPS)}.")
    texts = {
        at: json.dumps(list(values), default=lambda tensor: tensor.tolist())
        for at, values in zip(todo, scores, strict=True)
    }
    return pa.array(map(texts.get, range(len(rows))), pa.string())


def _item(row: Item) -> Item:
    image = row["image"]
    return {
        "image": bytes_to_PIL_image(image["bytes"] if isinstance(image, dict) else image),
        "question": {"from": "human", "value": f"<image>\n{row['question']}"},
        **{name: {"from": "gpt", "value": row[name]} for name in ("chosen", "rejected")},
        "idx": row["idx"],
        "metainfo": {name: row[name] for name in ("origin_dataset", "origin_split")}
        | {"origin_idx": row["idx"], "image_id": row["image_path"]},
    }


def _scored_item(row: Item) -> Item:
    try:
        logps = json.loads(row.get("logps") or row[_COMPUTED])
        values = logps["logps"] if isinstance(logps, dict) else logps
        return _item(row) | dict(zip(_LOGPS, values, strict=True))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise loaders.ShardcatError(
            f"The pair with idx {row.get('idx')!r} cannot be read ({error!r}). Repair it."
        ) from error
