"""A batch owns its memory, and a long run uses up neither memory nor descriptors."""

import resource
import sys
import time
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pytest
import torch

from loaders import Loader, Pack
from loaders.feed.device import map_tensors
from tests.support import dataset_of, limited, plain, write_arrow
from tests.support.loading import shared, start_method

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.mark.parametrize("options", [{}, {"collate_fn": list}, {"batching": Pack("ids", 8)}])
@pytest.mark.parametrize("workers", [0, 1])
def test_editing_a_batch_in_place_changes_no_other(options, workers):
    expected = plain(list(Loader(shared(), 3, **options)))
    loader = Loader(shared(), 3, num_workers=workers, **options)
    for _epoch in range(2):
        for batch, unedited in zip(loader, expected, strict=True):
            assert plain(batch) == unedited
            map_tensors(batch, torch.Tensor.zero_)


def growing(rows):
    return torch.full((100_000 * (1 + rows[0]["n"] // 30),), rows[0]["n"], dtype=torch.int32)


def test_reused_shared_memory_changes_no_batch_that_a_slow_loop_keeps():
    loader, kept = Loader(shared(), 2, collate_fn=growing, num_workers=2), []
    for batch in chain(islice(loader, 7), loader):
        kept.append(batch)
        time.sleep(0.01)
    assert [batch.unique().tolist() for batch in kept] == [[n] for n in range(0, 108, 2)]


def large_now_and_then(rows):
    return torch.full((40_000 if rows[0]["n"] % 4 == 0 else 3,), rows[0]["n"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_two_thousand_batches_can_be_kept_with_few_descriptors():
    loader = Loader(shared(), 1, collate_fn=large_now_and_then, num_workers=2)
    with limited(resource.RLIMIT_NOFILE, 256):
        kept = list(islice(loader.endless(), 2000))

    assert [int(batch[-1]) for batch in kept] == [n % 108 for n in range(2000)]
    assert not any(batch.is_shared() for batch in kept)


def private_kilobytes(rows):
    """Pages that this process has written, those copied after a fork included. Files aside."""
    total, anonymous = 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        if not line[0].isupper():
            anonymous = line.split()[4] == "0"
        elif anonymous and line.startswith("Private_Dirty"):
            total += int(line.split()[1])
    return total


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_private_memory_of_forked_workers_stays_flat(cat):
    write_arrow("data/s.arrow", {"n": np.arange(1_000_000)})
    cat.build("data")
    loader = Loader(
        dataset_of(cat), 25_000, shuffle=True, num_workers=2, collate_fn=private_kilobytes
    )
    with start_method("fork"):
        used = list(loader)
    assert max(used[-10:]) - max(used[:16]) < 8000
