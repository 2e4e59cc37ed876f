"""Write the folders here with other projects' writers, and record their readers' rows.

    pip install --no-deps megatron-core==0.16.1 mosaicml-streaming==0.13.0 datatrove==0.10.1
    pip install brotli catalogue cramjam humanize loguru python-snappy "tokenizers<1" zstd
    python -m tests.written.make

Run it in the benchmarks' environment. `<name>.json` has the rows of the folder `<name>`.
"""

import contextlib
import json
import shutil
import tempfile
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.mds_peer import MDSWriter, StreamingDataset, merge_index
from tests.support import image_bytes, pixels
from tests.written import comparable

HERE = Path(__file__).parent
DOCUMENTS = [[[1, 2, 3]], [[4], [5, 6], [7]], [], [[]], [[8, 9]], *([[n] * n] for n in range(1, 6))]
"""Each is a list of sequences."""


def megatron(folder):
    from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder

    folder.mkdir()
    kinds = {kind.name: (getattr(np, kind.name), False) for kind in DType}
    for name, (dtype, multimodal) in (kinds | {"modes": (np.int32, True)}).items():
        builder = IndexedDatasetBuilder(str(folder / f"{name}.bin"), dtype, multimodal)
        largest = np.iinfo(dtype).max if np.issubdtype(dtype, np.integer) else 0.5
        for document in [*DOCUMENTS, [[largest]]]:
            for mode, sequence in enumerate(document):
                builder.add_item(torch.from_numpy(np.array(sequence, dtype)), mode)
            builder.end_document()
        builder.finalize(str(folder / f"{name}.idx"))
    return read_megatron(folder)


def read_megatron(folder):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    rows = {}
    for path in sorted(folder.rglob("*.bin")):
        dataset = IndexedDataset(str(path.with_suffix("")))
        bounds = dataset.document_indices.tolist()
        rows[path.name] = [
            {"input_ids": [token for at in range(first, end) for token in dataset[at].tolist()]}
            for first, end in pairwise(bounds)
        ]
    return rows


def datatrove(folder):
    from datatrove.data import Document
    from datatrove.pipeline.tokens import DocumentTokenizer, DocumentTokenizerMerger
    from tokenizers import Tokenizer, models, pre_tokenizers

    def tokenize(name, words, **options):
        tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(words)}, "w0"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.save("words.json")
        for rank in range(2):
            texts = (" ".join(f"w{words - n - k}" for k in range(n + rank)) for n in range(1, 6))
            documents = [Document(text, str(at)) for at, text in enumerate(texts)]
            step = DocumentTokenizer(str(folder / name), "words.json", eos_token="w1", **options)
            step.run(documents, rank, 2)

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        tokenize("unshuffled", 100, shuffle_documents=False, save_loss_metadata=True)
        tokenize("wide", 70_000, seed=0)
    merger = DocumentTokenizerMerger(str(folder / "wide"), str(folder / "merged"), "all", seed=0)
    merger.run(None)
    return read_datatrove(folder)


def read_datatrove(folder):
    from datatrove.pipeline.tokens.merger import get_data_reader, load_doc_ends

    rows = {}
    for path in sorted(folder.rglob("*.ds")):
        size = int(Path(f"{path}.metadata").read_text().splitlines()[0].split("|")[1])
        ends = load_doc_ends(Path(f"{path}.index").open("rb"))  # noqa: SIM115
        rows[str(path.relative_to(folder))] = [
            {"input_ids": np.frombuffer(document, f"<u{size}").tolist()}
            for document in get_data_reader(path.open("rb"), ends, size)
        ]
    return rows


def _mds_row(n):
    image = Image.fromarray(pixels(n, 4, 4))
    numbers = [f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (16, 32, 64)]
    return {
        **{name: (name, n + (0.25 if "float" in name else 0)) for name in numbers},
        "int8": ("int8", -n),
        "uint8": ("uint8", 255 - n),
        "n": ("int", n),
        "text": ("str", "é文" * n),
        "blob": ("bytes", bytes(range(n))),
        "meta": ("json", {"a": [n, None], "b": "x"} if n % 3 else {"a": []}),
        "big": ("str_int", 10**25 + n),
        "ratio": ("str_float", n / 3),
        "price": ("str_decimal", Decimal(n) / 8),
        "tokens": ("ndarray:uint16", np.arange(300 if n == 3 else n + 1, dtype=np.uint16)),
        "fixed": ("ndarray:float32:2,2", np.full((2, 2), n, np.float32)),
        "any": ("ndarray", np.full((n + 1, 2) if n % 5 == 4 else n + 1, n, np.int8)),
        "vector": ("ndarray", np.full(n + 1, n, np.float16)),
        "jpeg": ("jpeg", image),
        "png": ("png", image),
        "pil": ("pil", image.convert(("RGB", "L", "RGBA", "CMYK", "1")[n % 5])),
        "pngs": ("list[png]", [image] * (n % 3)),
        "pils": ("list[pil]", [image]),
        "frames": ("jpeg_array", [image_bytes(image, "JPEG")] * (n == 0) or [_DOT]),
    }


_DOT = image_bytes(pixels(0, 1, 1), "JPEG", optimize=True)


def _write_mds(folder, rows, **options):
    columns = {name: encoding for name, (encoding, _) in rows[0].items()}
    with MDSWriter(out=str(folder), columns=columns, **options) as writer:
        for row in rows:
            writer.write({name: value for name, (_, value) in row.items()})


def mds(folder):
    _write_mds(folder, [_mds_row(n) for n in range(10)], size_limit=14_000, hashes=["xxh64"])
    return read_mds(folder)


def mds_nested(folder):
    for part, compression in enumerate([None, "zstd", "gz", "bz2"]):
        rows = [
            {"n": ("int", n), "text": ("str", f"row {n}")} for n in range(part * 9, part * 9 + 9)
        ]
        _write_mds(folder / str(part), rows, compression=compression)
    merge_index(str(folder), keep_local=True)
    return read_mds(folder)


def mds_refused(folder):
    _write_mds(folder / "pickled", [{"thing": ("pkl", {1, 2})}])
    _write_mds(folder / "brotli", [{"n": ("int", 1)}], compression="br")


def read_mds(folder):
    with tempfile.TemporaryDirectory() as scratch:  # It unpacks shards beside themselves.
        dataset = StreamingDataset(local=shutil.copytree(folder, f"{scratch}/copy"), batch_size=1)
        return comparable([dataset[at] for at in range(dataset.num_samples)])


if __name__ == "__main__":
    for write in (megatron, datatrove, mds, mds_nested, mds_refused):
        shutil.rmtree(HERE / write.__name__, ignore_errors=True)
        if rows := write(HERE / write.__name__):
            (HERE / f"{write.__name__}.json").write_text(json.dumps(rows) + "\n")
