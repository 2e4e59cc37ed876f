"""One file of 2 GB, built and annotated by two workers and by one.

Each is a whole command, with its imports, and all pages are in memory. The annotation is a Python
function that counts each text's words. Arguments choose the files by their endings.
"""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.corpora import large_file
from benchmarks.harness import SCRATCH, Rates, compare, race, require, scratch
from catalog import Catalog

SIZE, TARGET = 2_000_000_000, 1.6
WORKERS = {"shardcat": 2, "one worker": 1}
_WORDS = """
def words(batch):
    return {"words": [len(text.split()) for text in batch["text"].to_pylist()]}
"""


def run(workers: int, *arguments: str) -> int:
    command = [str(Path(sys.executable).with_name("catalog")), *arguments, f"--workers={workers}"]
    env = os.environ | {"SHARDCAT_CACHE": str(SCRATCH / "large-cache")}
    subprocess.run(
        command, cwd=SCRATCH / f"large-{workers}", env=env, check=True, capture_output=True
    )
    return 1


def start_anew(path: Path, workers: int) -> None:
    (scratch(f"large-{workers}") / "words.py").write_text(_WORDS)
    scratch("large-cache")
    os.sync()
    with path.open("rb") as file, open(os.devnull, "wb") as nowhere:
        shutil.copyfileobj(file, nowhere, 1 << 20)


def time_file(path: Path) -> None:
    steps = {
        "build": ("build", str(path), "--name=data"),
        "annotate": ("annotate", "data", "--function=words.py:words"),
    }
    rates = {step: {side: Rates([]) for side in WORKERS} for step in (*steps, "both")}
    for _ in range(3):
        for side, workers in WORKERS.items():
            start_anew(path, workers)
            for step, arguments in steps.items():
                found = race({side: partial(run, workers, *arguments)}, 1, warm=False)
                rates[step][side].rounds.extend(found[side].rounds)
            seconds = sum(1 / rates[step][side].rounds[-1] for step in steps)
            rates["both"][side].rounds.append(1 / seconds)
    digest = "sum(hash(row_idx, id, score, text_length, words)::HUGEINT)"
    sql = f"SELECT count(*), {digest} FROM by_dataset.data"
    one, two = (Catalog(SCRATCH / f"large-{n}/catalog.duckdb").query(sql) for n in (1, 2))
    require(one == two, "the rows do not depend on the workers")
    for step, found in rates.items():
        compare(f"{path.name}, {step}, two workers", found, "one worker", TARGET)


if __name__ == "__main__":
    for ending in sys.argv[1:] or ("jsonl", "parquet"):
        time_file(large_file(f"texts.{ending}", SIZE))
