"""Write the demo's corpus: captioned pictures of shapes in tars, and text with quality scores."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageDraw

SHAPES = ("circle", "square", "triangle")
_COLOURS = {"red": (220, 60, 50), "green": (60, 180, 80), "blue": (70, 110, 230)}
_TOPICS = {
    "cooking": "simmer the onions then season and serve with warm bread",
    "sailing": "trim the mainsail and hold a course close to the wind",
    "gardens": "prune the roses in spring and water the beds at dusk",
}
_SHARDS, _ROWS, _SIDE = 4, 500, 32


def write_corpus(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for name in ("pictures", "articles", "quality"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for shard in range(_SHARDS):
        with tarfile.open(folder / "pictures" / f"pictures-{shard}.tar", "w") as archive:
            for row in range(_ROWS):
                for extension, content in _picture(rng).items():
                    member = tarfile.TarInfo(f"{shard}{row:04}.{extension}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
        pq.write_table(_articles(rng), folder / "articles" / f"articles-{shard}.parquet")
        np.save(folder / "quality" / f"articles-{shard}.npy", rng.beta(2, 2, _ROWS))


def _picture(rng: np.random.Generator) -> dict[str, bytes]:
    label, colour = int(rng.integers(len(SHAPES))), str(rng.choice(list(_COLOURS)))
    size = int(rng.integers(6, 26))
    left, top = rng.integers(0, _SIDE - size, 2).tolist()
    right, bottom = left + size, top + size
    image = Image.fromarray(rng.integers(0, 40, (_SIDE, _SIDE, 3), np.uint8))
    pen, fill = ImageDraw.Draw(image), _COLOURS[colour]
    if SHAPES[label] == "triangle":
        pen.polygon([(left, bottom), (right, bottom), (left + size / 2, top)], fill)
    else:
        (pen.ellipse if SHAPES[label] == "circle" else pen.rectangle)(
            (left, top, right, bottom), fill
        )
    image.save(jpeg := io.BytesIO(), "JPEG", quality=92)
    return {
        "jpg": jpeg.getvalue(),
        "cls": str(label).encode(),
        "txt": f"a {colour} {SHAPES[label]}".encode(),
        "json": json.dumps({"colour": colour, "size": size}).encode(),
    }


def _articles(rng: np.random.Generator) -> pa.Table:
    topics = rng.choice(list(_TOPICS), _ROWS, p=(0.6, 0.3, 0.1)).tolist()
    counts = rng.integers(40, 400, _ROWS)
    pairs = zip(topics, counts, strict=True)
    texts = [" ".join(rng.choice(_TOPICS[topic].split(), count)) for topic, count in pairs]
    return pa.table({"text": texts, "domain": topics, "tokens": counts})
