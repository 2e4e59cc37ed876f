"""How many distinct shards a batch draws on, under each shuffle and in WebDataset. No timing."""

import io
import statistics
import tarfile
import warnings
from collections.abc import Iterable, Sequence
from operator import itemgetter
from pathlib import Path

import webdataset
from torch.utils.data import DataLoader

from benchmarks.harness import all_rows, prepared, require
from loaders import Loader, ManifestDataset, Stream

SHARDS, ROWS, BATCH, WORKERS = 128, 1000, 256, 4
STREAMS = (Stream(4), Stream(16), Stream(64), Stream(4, lanes=8))
Keys = Iterable[Sequence[str]]


def write_tars(folder: Path) -> None:
    """Each is 1 MB, so it is one piece. A key is `<shard>_<row>`."""
    folder.mkdir(parents=True)
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard:03}.tar", "w") as archive:
            for row in range(ROWS):
                member = tarfile.TarInfo(f"{shard:03}_{row:04}.txt")
                member.size = 1
                archive.addfile(member, io.BytesIO(b"x"))


def from_webdataset(tars: list[str], buffer: int, remixed: bool) -> Keys:
    """A DataLoader's batch comes from one worker, unless the workers' rows are `remixed`."""
    shuffled = webdataset.WebDataset(tars, shardshuffle=SHARDS, seed=0).shuffle(buffer, seed=0)
    keys = shuffled.map(itemgetter("__key__"))
    batches: Keys = DataLoader(keys, BATCH, num_workers=WORKERS, collate_fn=list)
    if remixed:
        batches = webdataset.DataPipeline(
            batches,
            webdataset.filters.unlisted(),
            webdataset.shuffle(buffer, seed=0),
            webdataset.batched(BATCH, collation_fn=None),
        )
    return batches


def report(name: str, batches: Keys) -> None:
    epoch = list(batches)
    keys = [key for batch in epoch for key in batch]
    require(len(keys) == len(set(keys)) == SHARDS * ROWS, f"{name} gives each row once")
    counts = [len({key.partition("_")[0] for key in b}) for b in epoch if len(b) == BATCH]
    print(
        f"shards in a batch, {name}: mean {statistics.mean(counts):.1f} "
        f"({min(counts)} to {max(counts)})",
        flush=True,
    )


def main() -> None:
    warnings.filterwarnings("ignore", "This DataLoader will create")  # More workers than cores.
    folder = prepared("mixing", write_tars)
    dataset = ManifestDataset(all_rows("mixing", folder), columns=["key"])
    for shuffle in (True, *STREAMS):
        report(f"shuffle={shuffle}", (b["key"] for b in Loader(dataset, BATCH, shuffle=shuffle)))
    tars = sorted(map(str, folder.glob("*.tar")))
    for buffer, remixed in ((1000, False), (1000, True), (10_000, True)):
        name = f"webdataset, {WORKERS} workers, buffer {buffer:,}{', remixed' * remixed}"
        report(name, from_webdataset(tars, buffer, remixed))


if __name__ == "__main__":
    main()
