"""5M TSV rows of about 330 bytes in two sources of 25 files, shuffled and mixed 3 to 1.

The processor decodes the JSON cell. Muffin's reader of lines is stood in for. Both sides are read
by a stock DataLoader with two workers, in batches of 64.
"""

import base64
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.workloads.common import HOME, forever, script

SCRIPT, TARGET = "SHARDCAT_BENCH_PREFERENCE", 1
CORPUS, FILES, ROWS = HOME / "workload-preference", 25, 100_000
WEIGHTS = {"captions": 3, "vqa": 1}


def _write(folder: Path) -> None:
    text = base64.b64encode(b'{"question": "What is this?", "answer": "A cat on a mat."}')
    cells = b"source\t%s\t%s\tmade-up\ttrain\t%%08d\t%%08d.jpg\n" % (b"QUJD" * 54, text)
    size = len(cells % (0, 0))
    for source in WEIGHTS:
        (folder / source).mkdir(parents=True)
        for number in range(FILES):
            stem, rows = (
                folder / source / f"{number:02}-{ROWS}",
                range(number * ROWS, (number + 1) * ROWS),
            )
            stem.with_suffix(".tsv").write_bytes(b"".join(cells % (n, n) for n in rows))
            stem.with_suffix(".lineidx").write_text("".join(f"{n * size}\n" for n in range(ROWS)))


def prepare() -> None:
    from benchmarks.harness import prepared

    prepared(CORPUS.name, _write)


def _process(image: str, text: str, *origin: str, intent: str) -> dict[str, Any]:
    return {"image": base64.b64decode(image), "text": json.loads(base64.b64decode(text))}


def _batches(module: Any) -> Iterator[int]:
    from torch.utils.data import DataLoader

    module.register_data_processor.update(dict.fromkeys(WEIGHTS, _process))
    names = [f"{number:02}-{ROWS}.tsv" for number in range(FILES)]
    sources = [module.SingleDataSourceDataset(s, CORPUS / s, names, shuffle=True) for s in WEIGHTS]
    mixed = module.MultiDataSourceDataset(sources, list(WEIGHTS.values()), shuffle=True)
    return forever(DataLoader(mixed, 64, num_workers=2, collate_fn=len))


def ours(number: int, work: Path) -> Iterator[int]:
    from catalog.workloads import preference

    return _batches(preference)


class _Lines:
    def __init__(self, path: str) -> None:
        self.file = open(path)  # noqa: SIM115
        self.offsets = list(map(int, Path(path).with_suffix(".lineidx").read_text().split()))

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, row: int) -> list[str]:
        self.file.seek(self.offsets[row])
        return [cell.strip() for cell in self.file.readline().split("\t")]


def theirs(number: int, work: Path) -> Iterator[int]:
    stand_ins: dict[str, dict[str, Any]] = {
        "muffin.data.tsv_file": {"TSVFile": _Lines},
        "muffin.data.data_processors": {"register_data_processor": {}},
        "muffin.eval.muffin_inference_logp": {"inference_logp": None},
    }
    return _batches(script(SCRIPT, stand_ins))
