"""A shuffled epoch of 34,000 small tars, more than can be mapped, beside open, pread and close.

The bare loop is handed each record's path and place, checks nothing and parses nothing. A first
epoch includes opening the manifest and each file's first use. All pages are in memory throughout.
"""

import io
import os
import tarfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import compare, prepared, race, require
from catalog import Catalog
from loaders import Loader, ManifestDataset

TARS, ROWS, BATCH = 34_000, 16, 256
_PAYLOAD_BYTES = 1000
_SHARD = b"#####"  # Stands for the shard's number.


def write_tars(folder: Path) -> None:
    """Each row is a `bin` that starts with the numbers of its shard and row, and a `json`."""
    template = io.BytesIO()
    with tarfile.open(fileobj=template, mode="w") as archive:
        for row in range(ROWS):
            payload = (b"%s %d" % (_SHARD, row)).ljust(_PAYLOAD_BYTES)
            for kind, content in (("bin", payload), ("json", b'{"mag": 20}')):
                member = tarfile.TarInfo(f"tile_{row:06}.{kind}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    (folder / "shards").mkdir(parents=True)
    for shard in range(TARS):
        content = template.getvalue().replace(_SHARD, b"%05d" % shard)
        (folder / f"shards/{shard:05}.tar").write_bytes(content)
    catalog = Catalog(folder / "catalog.duckdb")
    catalog.build(folder / "shards")
    catalog.manifest("SELECT sample_id FROM samples", folder / "all")


def open_loader(folder: Path) -> Loader:
    return Loader(ManifestDataset(folder / "all", columns=["bin"]), BATCH, shuffle=True)


def epoch(loader: Loader) -> int:
    return sum(len(batch["bin"]) for batch in loader)


def bare_loop(records: list[tuple[str, int, int]]) -> int:
    for path, offset, length in records:
        descriptor = os.open(path, os.O_RDONLY)
        os.pread(descriptor, length, offset)
        os.close(descriptor)
    return len(records)


def records_of(loader: Loader, folder: Path) -> list[tuple[str, int, int]]:
    """The path, offset and length of each row of one epoch, by what its content says."""
    paths = [str(folder / f"shards/{shard:05}.tar") for shard in range(TARS)]
    with tarfile.open(paths[0]) as archive:
        members = archive.getmembers()
    spans = [
        (first.offset, last.offset_data + last.size - first.offset)
        for first, last in zip(members[::2], members[1::2], strict=True)
    ]
    ids, said = [], []
    for batch in loader:
        ids += batch["sample_id"].tolist()
        said += [tuple(map(int, payload.split())) for payload in batch["bin"]]
    in_order = np.array(said)[np.argsort(ids)] @ [ROWS, 1]
    require(np.array_equal(in_order, np.arange(TARS * ROWS)), "each id has its own row, once")
    return [(paths[shard], *spans[row]) for shard, row in said]


def main() -> None:
    folder = prepared("many-tars", write_tars)
    loader = open_loader(folder)
    sides: dict[str, Callable[[], float]] = {
        "a first epoch": lambda: epoch(open_loader(folder)),
        "a later epoch": partial(epoch, loader),
        "open, pread and close": partial(bare_loop, records_of(loader, folder)),
    }
    rates = race(sides, rounds=3, warm=False)
    for name in ("a first epoch", "a later epoch"):
        compare(f"{TARS:,} tars, {name}", rates, "open, pread and close", 0.5, ours=name)


if __name__ == "__main__":
    main()
