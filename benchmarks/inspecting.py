"""`show`, `diff`, `report` and `trace` as whole commands, on a catalog of 20M rows."""

import json
import subprocess
import sys
import time
from functools import partial

from benchmarks.corpora import web_corpus
from benchmarks.harness import scratch
from benchmarks.selecting import build_web, select_command
from loaders.manifest.file import Manifest
from loaders.order.rules import Options
from loaders.order.state import save_state


def main() -> None:
    corpus = web_corpus()
    work = scratch("inspecting")
    catalog = build_web(corpus, work / "catalog.duckdb")
    select = partial(select_command, corpus, catalog.path, "2.5B")
    select(work / "best", "--by", "score")
    select(work / "drawn", "--by", "score", "--sample")
    catalog.manifest("SELECT sample_id, tokens FROM samples", work / "all")
    best = Manifest(work / "best")
    state = save_state(best, Options(1024, True, 0, None, False), 0, 0, cut_short={})
    (work / "state.json").write_text(json.dumps(state))
    sample = best.table()["sample_id"][0]
    print(f"`best` and `drawn` have about {len(best):,} rows, and `all` has every row.")
    for command in (
        *("show best", "show all", "diff best drawn", "diff best all"),
        *("report best -o best.html", "report all -o all.html", "report -o corpus.html"),
        "trace best --state state.json --step 2000 --world-size 8",
        f"trace best --state state.json --sample {sample} --world-size 8",
    ):
        start = time.perf_counter()
        line = [sys.executable, "-m", "catalog", *command.split(), "--db", str(catalog.path)]
        subprocess.run(line, cwd=work, check=True, capture_output=True)
        print(f"catalog {command}: {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main()
