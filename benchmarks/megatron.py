"""Shuffled batches of 32 Megatron documents, beside megatron-core's IndexedDataset.

It also checks that IndexedDataset reads `export --as megatron`.
"""

import filecmp
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks.harness import all_rows, both_ways, compare, drain, prepared, race, require, scratch
from catalog import Catalog
from loaders import Loader, ManifestDataset

with warnings.catch_warnings(action="ignore"):  # Of the GPU libraries that it does without.
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder


def write_documents(folder: Path) -> None:
    """500,000 documents of uint16, with a median of 545 tokens and a long tail."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    builder = IndexedDatasetBuilder(str(folder / "web.bin"), np.uint16)
    for length in rng.lognormal(6.3, 1, 500_000).clip(8).astype(int).tolist():
        builder.add_document(rng.integers(50_257, size=length, dtype=np.uint16), [length])
    builder.finalize(str(folder / "web.idx"))


class AsTensors:
    """Both sides give a list of int64 tensors. Workers send arrays, which cost less to send."""

    def __init__(self, batches: DataLoader[Any]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        for batch in self.batches:
            yield [torch.from_numpy(document.astype(np.int64)) for document in batch]


def check_export(corpus: Path, source: IndexedDataset) -> None:
    """Some documents, out of order and with repeats, as Megatron's own writer would write them."""
    work = scratch("megatron_export")
    catalog = Catalog(work / "catalog.duckdb")
    catalog.build(corpus)
    some = "FROM samples, range(2) WHERE row_idx % 100 <= range ORDER BY range, draw_key"
    manifest = catalog.manifest(f"SELECT sample_id {some}", work / "some.manifest")
    catalog.export(manifest, work / "out", as_="megatron")
    rows = catalog.query(f"SELECT row_idx {some}")["row_idx"].to_pylist()
    documents = [source[at] for at in rows]

    prefix = work / "out" / "part-00000-of-00001"
    exported = IndexedDataset(str(prefix))
    require(
        len(exported) == len(documents)
        and all(np.array_equal(exported[at], tokens) for at, tokens in enumerate(documents)),
        "IndexedDataset reads the manifest's documents from the export",
    )
    builder = IndexedDatasetBuilder(str(work / "own.bin"), np.uint16)
    for tokens in documents:
        builder.add_document(tokens, [len(tokens)])
    builder.finalize(str(work / "own.idx"))
    require(
        all(filecmp.cmp(f"{prefix}.{end}", work / f"own.{end}", False) for end in ("bin", "idx")),
        "the export has the bytes that IndexedDatasetBuilder writes",
    )
    print(f"Megatron reads an export of {len(documents):,} documents.", flush=True)


def main() -> None:
    corpus = prepared("megatron", write_documents)
    ours, peer = ManifestDataset(all_rows("megatron", corpus)), IndexedDataset(str(corpus / "web"))

    batch = next(iter(Loader(ours, 32, shuffle=True)))
    pairs = zip(batch["sample_id"].tolist(), batch["input_ids"], strict=True)
    require(
        all(np.array_equal(tokens, peer[at & 0xFFFFFFFF]) for at, tokens in pairs),
        "the documents are those of the ids",
    )
    check_export(corpus, peer)

    def theirs(workers: int) -> Callable[[], float]:
        batches = DataLoader(peer, 32, shuffle=True, num_workers=workers, collate_fn=list)
        return drain(AsTensors(batches), 3000, 32)

    shuffled = drain(Loader(ours, 32, shuffle=True), 6000, 32)
    rates = race({"shardcat": shuffled, **both_ways("IndexedDataset", theirs)})
    compare("Megatron documents", rates, "IndexedDataset", 2)


if __name__ == "__main__":
    main()
