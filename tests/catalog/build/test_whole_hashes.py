"""An edit that keeps the size of a file whose identity is a sampled hash."""

import gzip
import os
import random
from pathlib import Path

import pytest

from catalog import ShardcatError
from loaders import ManifestDataset, storage
from loaders.formats.tar import format as tar_format
from loaders.formats.text import lines
from loaders.storage import files
from tests.support import EVERYTHING, column, write_arrow, write_jsonl, write_parquet, write_tar
from tests.support.sharing import sampled

TEXTS = [random.Random(n).randbytes(500).hex() for n in range(100)]


@pytest.fixture(autouse=True)
def small_files_are_large(monkeypatch):
    """Only the first and the last byte are sampled."""
    for module in storage, files:
        monkeypatch.setattr(module, "WHOLE_HASH_BYTES", 50_000)
    monkeypatch.setattr(files, "_SAMPLES", 2)
    monkeypatch.setattr(files, "_SAMPLE_BYTES", 1)
    monkeypatch.setattr(lines, "_BLOCK_BYTES", 20_000)
    monkeypatch.setattr(tar_format, "_READ_BYTES", 20_000)


def write(name, texts):
    path, table = Path("d", name), [{"text": text} for text in texts]
    if name.endswith(".arrow"):
        return write_arrow(path, table)
    if name.endswith(".parquet"):
        return write_parquet(path, table, compression="none")
    write_jsonl(path, table)
    if name.endswith(".csv"):
        path.write_text("\n".join(["text", *texts]))
    if name.endswith(".gz"):
        path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes()), 0, mtime=0))
    return path


@pytest.mark.parametrize(
    ("name",), sampled(zip(["a.jsonl", "a.jsonl.gz", "a.csv", "a.parquet", "a.arrow"]), every=3)
)
def test_an_edit_gives_new_ids_and_a_touch_does_not(cat, name):
    path = write(name, TEXTS)
    cat.build("d")
    ids, manifest = column(cat, EVERYTHING), cat.manifest(EVERYTHING, "m")
    identity = storage.stamp(str(path)).hash
    assert column(cat, "SELECT hash FROM _index.files") == [identity]

    os.utime(path, (1, 1))
    cat.build("d")
    assert column(cat, EVERYTHING) == ids and ManifestDataset(manifest)[50]["text"] == TEXTS[50]

    write(name, [*TEXTS[:50], edited := TEXTS[50][:-1] + "x", *TEXTS[51:]])
    assert storage.stamp(str(path)).hash == identity
    assert "its content differs" in cat.verify().problems[0]
    with pytest.raises(ShardcatError, match="its content differs"):
        ManifestDataset(manifest)[50]
    cat.build("d")
    assert not set(ids) & set(column(cat, EVERYTHING))
    assert ManifestDataset(cat.manifest(EVERYTHING, "new"))[50]["text"] == edited


def test_text_is_hashed_as_it_is_scanned_and_a_tar_not_at_all(cat, monkeypatch):
    finish, unseen = storage.hashing.WholeHash.finish, []

    def noting(whole, file):
        unseen.append(os.fstat(file.fileno()).st_size - whole.seen.done)
        return finish(whole, file)

    monkeypatch.setattr(storage.hashing.WholeHash, "finish", noting)
    tar = write_tar("d/b.tar", {f"{n}.bin": text for n, text in enumerate(TEXTS)})

    cat.build(
        [tar, *(write(name, TEXTS) for name in ("a.jsonl", "c.jsonl.gz", "d.csv"))], workers=1
    )

    assert unseen == [0, 0, 0]
