"""2.5B tokens by score from 20M rows in 576 domains, beside WebOrganizer's selection script."""

import contextlib
import io
import subprocess
import sys
from functools import partial
from multiprocessing import Pool
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.corpora import web_corpus
from benchmarks.harness import baseline, compare, race, require, scratch
from catalog import Catalog

VARIANTS = {
    "--sample": ["--by", "score", "--sample"],
    "skewed scores": ["--by", "score ** 20"],
    "constant scores": ["--by", "1"],
    "integer scores": ["--by", "floor(score * 5)"],
}


def build_web(corpus: Path, db: Path) -> Catalog:
    folders = {
        "tokens": "tokens",
        "score": "scores",
        "topic": "domains_topics",
        "format": "domains_formats",
    }
    sidecars = {name: corpus / folder for name, folder in folders.items()}
    catalog = Catalog(db)
    catalog.build(corpus / "documents", name="web", sidecar=sidecars, sidecars_only=True)
    return catalog


def select_command(corpus: Path, db: Path, tokens: str, output: Path, *ranking: str) -> int:
    """The whole command, from start-up to the manifest."""
    command = [sys.executable, "-m", "catalog", "select", "--db", str(db), "--tokens", tokens]
    command += ["--per", "topic,format", "--weights", str(corpus / "weights.json")]
    command += ["--shortfall", "keep", "-o", str(output), *ranking]
    subprocess.run(command, check=True, capture_output=True)
    return 1


def select_by_script(script: ModuleType, corpus: Path, chosen: list[Any]) -> int:
    """Its selection step alone: loading the sidecars and choosing, but writing nothing."""
    folders = script.DatasetOptions(
        input_base=corpus,
        output_base=corpus,
        annotations_dir=Path("scores"),
        domains_dir=[Path("domains_topics"), Path("domains_formats")],
        domain_suffix=["__choice.npy"] * 2,
        ref_distribution=corpus / "weights.json",
    )
    stems = sorted(path.stem for path in (corpus / "tokens").iterdir())
    budget = script.SelectOptions(num_tokens=2_500_000_000)
    with Pool(2) as pool, contextlib.redirect_stdout(io.StringIO()):
        chosen[:] = script.compute_global_indices(stems, pool, folders, budget)
    return 1


def main() -> None:
    corpus = web_corpus()
    work = scratch("selecting")
    catalog = build_web(corpus, work / "catalog.duckdb")
    select = partial(select_command, corpus, catalog.path, "2.5B")
    sides = {"shardcat": partial(select, work / "best", "--by", "score")}
    sides |= {name: partial(select, work / "other", *flags) for name, flags in VARIANTS.items()}
    chosen: list[Any] = []
    if script := baseline("SHARDCAT_BENCH_WEB", "datatools"):
        sides["the script"] = partial(select_by_script, script, corpus, chosen)
    rates = race(sides, rounds=3, warm=False)
    if script:
        sql = "SELECT dataset_row FROM best JOIN samples USING (sample_id) ORDER BY 1"
        ours = catalog.query(sql, with_={"best": work / "best"})["dataset_row"].to_numpy()
        require(np.array_equal(ours, np.sort(chosen[0])), "both choose the same rows")
        compare(f"select, the same {len(ours):,} rows", rates, "the script", 15)
    for name in VARIANTS:
        compare(f"select, {name}", rates, "shardcat", None, ours=name)


if __name__ == "__main__":
    main()
