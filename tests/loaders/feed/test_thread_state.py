"""A worker thread changes nothing that the whole process shares."""

import torch

from tests.support import (
    EVERYTHING,
    image_bytes,
    pixels,
    run_python,
    write_bytes,
    write_jsonl,
    write_parquet,
    write_tar,
)

# In a process of its own, so that what is done only on first use is seen too.
WATCH = """
import csv, os, random, sys, threading, warnings
import numpy as np, torch
from PIL import Image, ImageFile
from loaders import Loader, ManifestDataset

SETTERS = {
    function.__code__
    for function in (
        warnings.catch_warnings.__enter__, warnings.simplefilter, warnings.filterwarnings,
        type(os.environ).__setitem__, torch.manual_seed, torch.set_default_dtype,
    )
}
called, threads = set(), set()

def watch(frame, event, argument):
    threads.add(threading.current_thread().name.partition("_")[0])
    if event == "call" and frame.f_code in SETTERS:
        called.add(f"{frame.f_code.co_name} from {frame.f_back.f_code.co_filename}")

def state():
    return (
        list(warnings.filters), dict(os.environ), os.getcwd(), csv.field_size_limit(),
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, random.getstate(),
        np.random.get_state()[1].tolist(), torch.get_rng_state().tolist(), sys.getrecursionlimit(),
    )

loaders = [
    Loader(ManifestDataset("m", images=mode), 1, num_workers=2) for mode in ("pil", "tensor")
]
before = state()
threading.setprofile(watch)
print([len(list(loader)) for loader in loaders], "shardcat" in threads, called, state() == before)
"""


def test_reading_and_decoding_on_threads_leaves_the_process_as_it_was(cat, monkeypatch):
    monkeypatch.setenv("SHARDCAT_MAX_PIXELS", str(10**10))  # Past Pillow's own limit.
    images = [image_bytes(pixels(), kind) for kind in ("PNG", "JPEG", "WEBP", "TIFF", "GIF")]
    write_parquet("data/a.parquet", {"image": [{"bytes": data, "path": None} for data in images]})
    write_tar("data/b.tar", {"0.jpg": images[1], "0.npy": pixels(), "0.json": {"a": 1}})
    write_jsonl("data/c.jsonl.zst", [{"text": "x" * 999}])
    write_bytes("data/d.csv.gz", b"text\n" + b"x" * 200_000 + b"\n")
    torch.save({"ids": torch.zeros(1, 999)}, "data/e.pt")
    cat.build("data")
    cat.manifest(EVERYTHING, "m")

    assert run_python("-c", WATCH).ok() == "[9, 9] True set() True\n"
