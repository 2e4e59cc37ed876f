"""From raw files to the first shuffled batch, with no catalog, no cache and no page in memory.

Each side is a new process, timed with its imports. Arguments choose the corpora by name.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.corpora import large_file, text_corpus
from benchmarks.harness import both_ways, compare, drop_pages, race, require, scratch

OURS = """
import catalog, loaders
data = catalog.Catalog(f"{work}/catalog.duckdb")
data.build(corpus, name="data")
manifest = data.manifest("SELECT sample_id FROM samples", f"{work}/all.manifest")
loader = loaders.Loader(loaders.ManifestDataset(manifest), 256, shuffle=True)
"""
DATASETS = """
import datasets, torch
datasets.disable_progress_bars()
files = sorted(f"{corpus}/{name}" for name in os.listdir(corpus))
kind = "parquet" if files[0].endswith(".parquet") else "json"
count = min(workers, len(files)) or None
data = datasets.load_dataset(kind, data_files=files, split="train", num_proc=count)
loader = torch.utils.data.DataLoader(data, 256, shuffle=True)
"""
LITDATA = """
from pathlib import Path
from benchmarks import litdata_peer
litdata_peer.convert("text", Path(corpus), Path(work, "chunks"))
loader = litdata_peer.loader(Path(work, "chunks"), 256, 0)
"""
CORPORA: dict[str, Callable[[], Path]] = {
    "parquet": text_corpus,
    "jsonl.gz": lambda: large_file("texts.jsonl.gz", 500_000_000).parent,
}


def first_batch(program: str, corpus: Path, workers: int = 0) -> int:
    """The process ends with its batch, and tidies nothing up."""
    work = scratch("first-batch")
    start = f"import os\ncorpus, work, workers = {str(corpus)!r}, {str(work)!r}, {workers}\n"
    end = "print(len(next(iter(loader))['text']), flush=True)\nos._exit(0)"
    env = {"SHARDCAT_CACHE": f"{work}/cache", "HF_HOME": f"{work}/hf", "HF_HUB_OFFLINE": "1"}
    said = subprocess.check_output(
        [sys.executable, "-c", start + program + end], env=os.environ | env, text=True
    )
    require(said.split()[-1] == "256", "the batch has 256 texts")
    return 1


def reset(corpus: Path) -> None:
    scratch("first-batch")
    os.sync()
    drop_pages(corpus)


def time_beside_datasets(name: str, corpus: Path) -> None:
    sides = both_ways("datasets", lambda n: partial(first_batch, DATASETS, corpus, n))
    if len(list(corpus.iterdir())) == 1:  # It gives a file to one process.
        sides = {"datasets": sides["datasets"]}
    sides["shardcat"] = partial(first_batch, OURS, corpus)
    rates = race(sides, warm=False, reset=partial(reset, corpus))
    compare(f"raw {name} to the first batch", rates, "datasets", 1.5)


def time_beside_litdata(corpus: Path) -> None:
    """Its conversion takes half a minute, so it gets fewer rounds."""
    programs = {"shardcat": OURS, "LitData": LITDATA}
    sides = {name: partial(first_batch, program, corpus) for name, program in programs.items()}
    rates = race(sides, 3, warm=False, reset=partial(reset, corpus))
    compare("raw parquet to the first batch", rates, "LitData", 1)


if __name__ == "__main__":
    for name in sys.argv[1:] or [*CORPORA, "litdata"]:
        if name == "litdata":
            time_beside_litdata(text_corpus())
        else:
            time_beside_datasets(name, CORPORA[name]())
