"""Each guide's examples run as written, and print what the guide shows."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from catalog import Catalog
from loaders import ManifestDataset
from tests.support import CHECKOUT, downloads, embedders, manual
from tests.support.stores import point_clients_at, serving

SELF_CONTAINED = ["concepts", "building", "changing-runs"]
ON_THE_DEMO = ["querying", "annotate", "selection", "inspecting", "export", "cache", "viewer"]
WITH_A_TEST_OF_THEIR_OWN = ["training", "frameworks", "images", "audio-video", "pretraining"]
WITH_A_TEST_OF_THEIR_OWN += ["fine-tuning", "picture-chats", "hard-negatives", "remote"]
WITH_A_TEST_OF_THEIR_OWN += ["detection", "picture-cleaning", "curation"]
NOT_GUIDES = ["glossary", "architecture", "benchmarks"]


def guide(name):
    return (CHECKOUT / f"docs/{name}.md").read_text(encoding="utf-8")


def test_no_guide_is_left_out():
    known = SELF_CONTAINED + ON_THE_DEMO + WITH_A_TEST_OF_THEIR_OWN + NOT_GUIDES
    assert sorted(path.stem for path in (CHECKOUT / "docs").glob("*.md")) == sorted(known)


def test_readme():
    manual.write_photos()
    manual.follow((CHECKOUT / "README.md").read_text(encoding="utf-8"))
    assert Path("train.manifest").exists()


@pytest.mark.parametrize("name", SELF_CONTAINED)
def test_in_an_empty_folder(name):
    manual.follow(guide(name))


@pytest.mark.parametrize("name", ON_THE_DEMO)
def test_on_the_demo(demo, name):
    manual.follow(guide(name))


@pytest.mark.slow
def test_training(demo):
    manual.follow(guide("training"))


def test_frameworks():
    """This makes the data. tests/system/test_frameworks.py runs the scripts, on two ranks."""
    manual.follow(guide("frameworks"))
    assert Path("train.manifest").exists()


def test_images(demo):
    pytest.importorskip("cv2")
    manual.write_scenes()
    manual.follow(guide("images"))


@pytest.mark.slow
def test_curation(monkeypatch):
    pytest.importorskip("py3langid")
    manual.write_crawl()
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    manual.follow(guide("curation"))

    made, again = (Catalog("catalog.duckdb").show(f"{d}/train.manifest") for d in (".", "again"))
    assert made["fingerprint"] == again["fingerprint"]
    texts = [row["clean"] for row in ManifestDataset("train.manifest", columns=["clean"])]
    assert 80 < len(texts) == len(set(texts)) < 105
    assert not any("@" in text for text in texts)
    sql = "FROM samples SELECT count(DISTINCT split) GROUP BY dup_group"
    assert set(Catalog("catalog.duckdb").query(sql)[0].to_pylist()) == {1}


def test_detection():
    downloads.write_all(downloads.coco(), "unpacked")
    for name in "train2017", "val2017", "annotations":
        shutil.make_archive(f"coco/{name}", "zip", "unpacked", name)
    manual.follow(guide("detection"))


def test_audio_and_video():
    manual.write_speech_and_clips()
    manual.follow(guide("audio-video").partition("## Fine-tune Whisper")[0])


@pytest.mark.slow
def test_whisper():
    manual.write_speech_and_clips()
    manual.write_whisper()
    manual.follow(guide("audio-video"))


@pytest.mark.slow
def test_pretraining(demo):
    manual.require_tokenizers()
    shutil.copy(CHECKOUT / "examples/pretrain.py", ".")
    manual.follow(guide("pretraining"))
    assert json.loads(Path("runs/step-15/loader_state.json").read_text())["step"] == 5

    # Two ranks that stopped and resumed have the weights of one that did neither.
    command = "pretrain.py train.manifest held-out.manifest --steps 10 --out straight"
    manual.torchrun("--nproc-per-node", "1", *command.split())
    resumed, straight = (checkpoint(f"{run}/step-10") for run in ("runs", "straight"))
    assert resumed["loader"] == straight["loader"]
    torch.testing.assert_close(resumed["model"], straight["model"], rtol=0, atol=1e-3)


def checkpoint(folder):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(folder, "whole.pt")
    return torch.load("whole.pt")


@pytest.mark.slow
def test_fine_tuning(request):
    manual.require_trl(request)
    manual.follow(guide("fine-tuning"))
    assert Path("runs/sft/checkpoint-2").exists()
    assert Path("runs/trl/checkpoint-1").exists()


@pytest.mark.slow
def test_picture_chats():
    manual.require_tokenizers()
    manual.write_picture_chats()
    manual.follow(guide("picture-chats"))
    assert Path("runs/vlm/checkpoint-1").exists()


def test_hard_negatives():
    pytest.importorskip("faiss")
    manual.follow(guide("hard-negatives"))


def test_picture_cleaning():
    pytest.importorskip("faiss")
    embedders.write_dino("facebook/dinov2-small")  # A folder is taken before a model of its name.
    embedders.write_pets()
    manual.follow(guide("picture-cleaning"))


def test_remote(made_demo, monkeypatch):
    pytest.importorskip("obstore")
    with serving() as server:
        point_clients_at(server.endpoint, monkeypatch)
        tars = (made_demo / "pictures").iterdir()
        server.files = {f"pictures/{tar.name}": tar.read_bytes() for tar in tars}
        manual.follow(guide("remote").replace("s3://corpus", "s3://b"))
