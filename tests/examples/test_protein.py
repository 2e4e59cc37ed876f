"""examples/protein.py, against the files as torch.load reads them."""

import math
import shutil
from itertools import groupby, islice
from pathlib import Path

import pytest
import torch

from examples import protein, synthetic


@pytest.fixture(autouse=True)
def corpus(isolated):
    """Nine files of 16 rows, except that one has 5."""
    synthetic.write_protein(Path("corpus"), 9, 16)
    short = "corpus/001/batch_00001.pt"
    torch.save(tuple(tensor[:5].clone() for tensor in torch.load(short)), short)


def loaders_of(*flags, corpus="corpus", world_size=1):
    args = protein.parse([corpus, "--work", "work", "--batch-size", "4", *flags])
    return {
        name: [
            protein.make_loader(path, args, name == "train", rank=rank, world_size=world_size)
            for rank in range(world_size)
        ]
        for name, path in protein.choose(args).items()
    }


def sub_batches(path):
    whole = torch.load(path)
    for x, t, s, x_t, alignments in zip(*(tensor.split(4) for tensor in whole), strict=True):
        used, used_t = x.ne(1).any(0), x_t.ne(1).any(0)
        yield x[:, used], t, s, x_t[:, used_t], alignments[:, used_t]


def assert_equal(batches, path):
    for batch, expected in zip(batches, sub_batches(path), strict=True):
        got = [batch[name] for name in ("x", "t", "S", "x_t", "log_alignments")]
        torch.testing.assert_close(got, list(expected), rtol=0, atol=0)


def files(loader):
    return [name for name, _ in groupby(shard for batch in loader for shard in batch["shard"])]


def test_it_trains_and_validates_on_a_corpus_of_its_own(capsys):
    losses = protein.main(["--work", "work", "--steps", "1"])
    assert len(losses) == 1 and math.isfinite(losses[0])
    assert "on 256 rows" in capsys.readouterr().out


def test_files_are_shuffled_and_their_sub_batches_are_exact():
    (loader,) = loaders_of()["train"]
    steps = list(islice(protein.files_of(loader), 12))
    names = [batches[0]["shard"][0] for batches in steps]
    everything = sorted(str(p.relative_to("corpus")) for p in Path("corpus").glob("00[01]/*"))
    assert sorted(names[:6]) == sorted(names[6:]) == everything
    assert names[:6] != names[6:]
    for name, batches in zip(names, steps, strict=True):
        assert_equal(batches, f"corpus/{name}")


def test_ranks_take_turns_within_a_file_and_have_equal_steps():
    first, second = map(list, loaders_of(world_size=2)["train"])
    in_turn = [batch for pair in zip(first, second, strict=True) for batch in pair]
    for name, batches in groupby(in_turn, lambda batch: batch["shard"][0]):
        if name == "001/batch_00001.pt":
            assert [len(batch["x"]) for batch in batches] == [3, 2]
        else:
            assert_equal(list(batches), f"corpus/{name}")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--segments 1 1", {"train": {"001"}, "valid": {"002"}}),
        ("--segments 1 29", {"train": {"001", "002"}}),
        ("--valid-segments 0 1", {"train": {"002"}, "valid": {"000", "001"}}),
    ],
)
def test_segment_ranges(flags, expected):
    splits = loaders_of(*flags.split())
    assert {name: {f[:3] for f in files(loader)} for name, (loader,) in splits.items()} == expected


def test_flat_folders_and_epoch_limits():
    Path("valid").mkdir()
    for number in (0, 1, 2, 10):
        shutil.copy("corpus/000/batch_00000.pt", f"valid/epoch_{number:02}_batch_7.pt")
    splits = loaders_of("--valid", "valid", "--valid-epochs", "2", corpus="corpus/002")
    assert sorted(files(*splits["train"])) == [f"batch_{number:05}.pt" for number in range(3)]
    assert files(*splits["valid"]) == ["epoch_00_batch_7.pt", "epoch_01_batch_7.pt"]
