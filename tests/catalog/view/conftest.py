"""One catalog with rows of every kind, which the tests only read."""

import contextlib
import json
import random
from pathlib import Path

import numpy as np
import pytest

import loaders
from catalog import Catalog
from tests.support import (
    chats,
    downloads,
    image_bytes,
    media,
    pixels,
    write_jsonl,
    write_parquet,
    write_tar,
)
from tests.support.prose import random_text
from tests.support.viewer import viewer

MARKUP = '"></p><script>window.ran = 1</script><img src=x onerror="window.ran = 1">'
TOPICS = "news", "it's", MARKUP


def write_pages():
    """Row n has the score n / 200. Every tenth has an address, and the last is a copy of row 3."""
    draws = random.Random(0)
    texts = [
        f"Page {n}. {random_text(draws, 70)}" + " Écrire à me@example.org." * (n % 10 == 0)
        for n in range(199)
    ]
    texts[5] = f"Page 5. {MARKUP} " * 5
    texts.append(texts[3])
    vectors = np.random.default_rng(0).normal(size=(200, 40)).astype(np.float32).tolist()
    rows = [
        {"text": text, "n": n, "score": n / 200, "topic": TOPICS[n % 3], "vector": vectors[n]}
        for n, text in enumerate(texts)
    ]
    for shard in range(2):
        write_parquet(f"web/{shard}.parquet", rows[shard * 100 :][:100], row_group_size=20)


def write_media():
    sounds = {"a.wav": media.sound_bytes(media.tone(2), 8000, "WAV")}
    write_tar("sounds/0.tar", sounds | {"b.wav": media.sound_bytes(media.tone(1), 8000, "AIFF")})
    clips = {"a.mp4": media.recording("mp4", "libx264", "aac", seconds=3)}
    write_tar("clips/0.tar", clips | {"b.mp4": media.recording("avi", "mpeg4", seconds=2)})
    spans = [{"audio_filepath": "long.flac", "offset": 2.0, "duration": 1.5, "text": "one"}]
    downloads.write_all({"long.flac": media.sound_bytes(media.warble(6), 16000)}, "spans")
    write_jsonl("spans/manifest.jsonl", spans)


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    pytest.importorskip("faiss")
    with contextlib.chdir(folder := tmp_path_factory.mktemp("viewed")):
        write_pages()
        write_media()
        call = {
            "type": "function",
            "function": {"name": "weather", "arguments": json.dumps({"city": "Tromsø"})},
        }
        calling = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "-3"},
        ]
        talks = [chats.turns('Say "hi"', "hi é"), [*chats.turns("Is it\ncold?"), *calling]]
        write_jsonl("talks/0.jsonl", [{"messages": talk, "n": n} for n, talk in enumerate(talks)])
        downloads.write_all(downloads.coco(), "coco")
        photos = {f"{n}.jpg": image_bytes(pixels(n, 40, 60), "JPEG") for n in range(8)}
        write_tar("photos/0.tar", photos | {"2.jpg": photos["2.jpg"][:700]})
        chats.save_model()

        cat = Catalog()
        for name in "web", "coco", "photos", "sounds", "clips", "spans":
            cat.build(name)
        cat.build("talks", payload=["messages"])
        cat.annotate("web", sql=r"regexp_replace(text, '\S+@\S+', 'EMAIL', 'g')", as_="clean")
        cat.annotate("web", tokenize="clean", tokenizer="model", eos=True)
        cat.annotate("web", text_stats="text")
        cat.annotate("web", neighbors="vector", k=3)
        cat.dedup("web", on="text")
        cat.annotate("talks", chat="messages", tokenizer="model", where="n = 0")
        sql = "SELECT sample_id, tokens, vector_neighbors[:2] AS near FROM by_dataset.web"
        cat.manifest(f"{sql} WHERE n < 150 ORDER BY n DESC", "train.manifest", ref="near")
        dataset = loaders.ManifestDataset("train.manifest", columns=["input_ids"])
        loader = loaders.Loader(dataset, 4, shuffle=True, batching=loaders.Pack("input_ids", 700))
        batches = [batch for _, batch in zip(range(5), loader, strict=False)]
        Path("state.json").write_text(json.dumps(loader.state_dict()))
    return folder, batches


@pytest.fixture(scope="session")
def served(built):
    with viewer("train.manifest", "--state", "state.json", cwd=built[0]) as running:
        yield running


@pytest.fixture
def web(built):
    """The catalog that is `served`."""
    return Catalog(built[0] / "catalog.duckdb")
