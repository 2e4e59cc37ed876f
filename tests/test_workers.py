"""Threads, worker processes and devices: the same batches, and a clean stop."""

import gc
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time
from collections import namedtuple
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from loading import job, joined, manifest, shared, start_method, values
from support import (
    CHECKOUT,
    dataset_of,
    image_bytes,
    pixels,
    plain,
    run_python,
    write_arrow,
    write_parquet,
    write_tar,
)
from torch.nn.utils.rnn import pack_sequence

from loaders import Loader, Pack, ShardcatError
from loaders.feeding.device import map_tensors

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def with_draws(row):
    return row | {"draws": np.array([random.random(), np.random.rand(), torch.rand(()).item()])}


def with_pid(row):
    return {"n": row["n"], "pid": os.getpid()}


def children():
    return {child.pid for child in multiprocessing.active_children()}


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize("workers", [0, 1, 2, 3])
@pytest.mark.parametrize("rows", [1, 108])
def test_any_workers_give_equal_counts_and_one_order(rows, workers, transform):
    sql = f"SELECT sample_id FROM samples WHERE n < {rows}"
    with start_method("fork"):
        loaders = job(shared(sql, transform=transform), 10, 2, shuffle=True, num_workers=workers)
        steps = list(zip(*loaders, strict=True))

    order = [n for parts in steps for n in joined(parts)]
    assert order == values(Loader(shared(sql), 10, shuffle=True))
    assert sorted(order) == list(range(rows))


def test_spawned_workers_give_the_same_batches():
    dataset = shared(transform=with_draws)
    with start_method("spawn"):
        alone, helped = (Loader(dataset, 8, shuffle=True, num_workers=count) for count in (0, 1))
        for _epoch in range(2):
            assert plain(list(helped)) == plain(list(alone))


def test_random_transform_differs_everywhere_and_repeats_by_seed_and_after_resume():
    def make(workers, rank=0, seed=0):
        options = {"shuffle": True, "seed": seed, "rank": rank, "world_size": 2}
        return Loader(shared(transform=with_draws), 9, num_workers=workers, **options)

    def draws(loader):
        return [row for _epoch in range(3) for row in values(loader, "draws")]

    first, stopped, resumed = draws(make(2)), make(2), make(1)
    before = values(islice(stopped, 2), "draws")
    resumed.load_state_dict(stopped.state_dict())
    everywhere = np.array([first, draws(make(0, rank=1)), draws(make(0, seed=1))])

    assert draws(make(0)) == first == before + draws(resumed)
    assert len(np.unique(everywhere)) == everywhere.size


@pytest.mark.parametrize("workers", [0, 1])
def test_generators_of_the_training_loop_are_left_alone(workers):
    def draws_after(batches):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(3)
        list(batches)
        return plain(with_draws({}))

    loader = Loader(shared(transform=with_draws), 50, num_workers=workers)
    assert draws_after(loader) == draws_after([])


@pytest.mark.parametrize("how", ["close", "drop"])
def test_workers_outlast_epochs_and_breaks_but_not_the_loader(how):
    loader = Loader(shared(transform=with_pid), 4, num_workers=2)
    batches = [*islice(loader, 3), *loader, *loader]
    pids = set(values(batches, "pid"))

    assert values(batches) == list(range(108)) * 2
    assert len(pids) == 2
    assert pids <= children()
    if how == "close":
        next(unfinished := iter(loader))
        loader.close()
        assert not pids & children()
        unfinished.close()
    del loader
    assert not pids & children()


def test_workers_of_a_loader_in_a_reference_cycle_stop_without_being_killed():
    trainer = [Loader(shared(transform=with_pid), 4, num_workers=1)]
    trainer.append(trainer)
    pids = values(trainer[0], "pid")
    [worker] = [child for child in multiprocessing.active_children() if child.pid in pids]
    del trainer
    gc.collect()
    assert worker.exitcode == 0


def test_break_stops_threads():
    loader = Loader(shared(), 2, num_workers=2)
    for _batch in loader.endless():
        break
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("shardcat")]


def test_pass_left_unfinished_at_exit_says_nothing(cat):
    write_tar("data/s.tar", {f"{n}.jpg": image_bytes(pixels(n), "JPEG") for n in range(9)})
    cat.build("data")
    cat.manifest("SELECT sample_id FROM samples", "m.manifest")
    dataset = "loaders.ManifestDataset('m.manifest', images='tensor')"
    script = f"batches = loaders.Loader({dataset}, 2, num_workers=2).endless(); next(batches)"
    # A function ties the script's names into a cycle, which is collected late.
    result = run_python("-c", f"import loaders\n{script}\ndef train(): pass")
    assert (result.status, result.stderr) == (0, "")


def growing(rows):
    return torch.full((100_000 * (1 + rows[0]["n"] // 30),), rows[0]["n"], dtype=torch.int32)


def test_reused_shared_memory_changes_no_batch_that_a_slow_loop_keeps():
    loader, kept = Loader(shared(), 2, collate_fn=growing, num_workers=2), []
    for batch in chain(islice(loader, 7), loader):
        kept.append(batch)
        time.sleep(0.01)
    assert [batch.unique().tolist() for batch in kept] == [[n] for n in range(0, 108, 2)]


def test_dead_worker_is_reported_and_the_next_pass_goes_on():
    def dying(row):
        if row["n"] == 50 and not Path("died").exists():
            Path("died").touch()
            os._exit(1)
        return row

    loader, batches = Loader(shared(transform=dying), 4, num_workers=1), []
    with start_method("fork"):
        with pytest.raises(RuntimeError, match="worker"):
            batches.extend(loader)
        assert values([*batches, *loader]) == list(range(108))


INTERRUPTED = """
import os, sys, time, loaders

def with_pid(row):
    return {"pid": os.getpid()}

def pids(batches):
    return {pid for batch in batches for pid in batch["pid"].tolist()}

if __name__ == "__main__":
    dataset = loaders.ManifestDataset(sys.argv[1], transform=with_pid)
    loader = loaders.Loader(dataset, 4, num_workers=2)
    first = pids(loader)
    try:
        for batch in loader:
            print(*first, flush=True)
            time.sleep(60)
    except KeyboardInterrupt:
        print(*pids(loader), flush=True)
    for batch in loader.endless():
        pass
"""


@on_linux
def test_ctrl_c_may_be_caught_and_otherwise_leaves_no_workers():
    Path("train.py").write_text(INTERRUPTED)
    with subprocess.Popen(
        [sys.executable, "train.py", manifest()],
        env=os.environ | {"PYTHONPATH": str(CHECKOUT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell starts background jobs with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        try:
            pids = []
            for _interrupt in range(2):
                pids.append(set(child.stdout.readline().split()))
                time.sleep(0.1)
                os.killpg(child.pid, signal.SIGINT)
            errors = child.communicate(timeout=60)[1]
            left = [pid for pid in pids[0] if Path(f"/proc/{pid}").exists()]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)

    assert len(pids[0]) == 2
    assert pids[1] == pids[0]
    assert errors.rstrip().endswith("KeyboardInterrupt")
    assert not left


class Unpicklable(Exception):
    def __init__(self, *, why):
        super().__init__(why)


@pytest.mark.parametrize(
    ("error", "workers", "kind"),
    [
        (KeyError("lost"), 0, KeyError),
        (KeyError("lost"), 2, KeyError),
        (Unpicklable(why="odd"), 2, RuntimeError),
        (StopIteration(), 0, RuntimeError),
    ],
)
def test_error_in_a_transform_comes_at_its_own_batch(error, workers, kind):
    def failing(row):
        if row["n"] == 42:
            raise error
        return row

    loader = Loader(shared(transform=failing), 4, num_workers=workers, on_error="replace")
    batches = []
    with start_method("fork"), pytest.raises(kind) as raised:
        batches.extend(loader)

    assert values(batches) == list(range(40))
    assert loader.state_dict()["step"] == 10
    assert not workers or "in failing" in raised.value.__notes__[0]
    loader.close()


def varied(rows):
    n = rows[0]["n"]
    return {
        "large": torch.full((300_001,), n, dtype=torch.uint8),
        "wide": torch.arange(n, n + 90_000.0).reshape(300, 100, 3).permute(2, 0, 1),
        "half": torch.tensor([n], dtype=torch.bfloat16),
        "scalar": torch.tensor(n > 0),
        "empty": torch.zeros(0, 3),
    }


def test_tensors_of_any_kind_come_back_from_workers():
    pairs = zip(
        *(Loader(shared(), 40, collate_fn=varied, num_workers=n) for n in (0, 1)), strict=True
    )
    for expected, found in pairs:
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def large_now_and_then(rows):
    return torch.full((40_000 if rows[0]["n"] % 4 == 0 else 3,), rows[0]["n"])


@on_linux
def test_two_thousand_batches_can_be_kept_with_few_descriptors():
    loader = Loader(shared(), 1, collate_fn=large_now_and_then, num_workers=2)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        kept = list(islice(loader.endless(), 2000))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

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


@on_linux
def test_private_memory_of_forked_workers_stays_flat(cat):
    write_arrow("data/s.arrow", {"n": np.arange(1_000_000)})
    cat.build("data")
    loader = Loader(
        dataset_of(cat), 25_000, shuffle=True, num_workers=2, collate_fn=private_kilobytes
    )
    with start_method("fork"):
        used = list(loader)
    assert max(used[-10:]) - max(used[:16]) < 8000


@pytest.mark.parametrize("options", [{}, {"collate_fn": list}, {"batching": Pack("ids", 8)}])
@pytest.mark.parametrize("workers", [0, 1])
def test_editing_a_batch_in_place_changes_no_other(options, workers):
    expected = plain(list(Loader(shared(), 3, **options)))
    loader = Loader(shared(), 3, num_workers=workers, **options)
    for _epoch in range(2):
        for batch, unedited in zip(loader, expected, strict=True):
            assert plain(batch) == unedited
            map_tensors(batch, torch.Tensor.zero_)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "collate_fn": len}])
def test_stats_count_rows_waiting_and_the_cache(cat, options):
    for shard in range(2):
        write_parquet(f"data/s{shard}.parquet", {"n": range(5)})
    cat.build("data")

    for hits in (0, 2):
        loader = Loader(dataset_of(cat), 4, **options)
        assert not any(loader.stats().values())
        list(loader)
        stats = loader.stats()
        assert stats.pop("rows_per_second") > 0
        assert 0 < stats.pop("wait_share") <= 1
        cache = {"cache_hits": hits, "cache_misses": 2 - hits}
        assert stats == {"rows": 10, "batches": 3, "replaced_rows": 0} | cache


Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Record:
    pair: Pair
    sequences: object


def nested(rows):
    n = torch.tensor([row["n"] for row in rows])
    return Record(Pair({"n": [n]}, n[:1].expand(3)), pack_sequence([n], enforce_sorted=False))


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_gpu)])
def test_tensors_reach_the_device_from_any_structure(device):
    for batch in Loader(shared(), 50, collate_fn=nested, device=device):
        tensors = batch.pair.left["n"][0], batch.pair.right, batch.sequences.data
        assert {tensor.device.type for tensor in tensors} == {device}


@needs_gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_cuda_batches_are_whole_while_the_gpu_is_busy(workers):
    loader = Loader(shared(), 4, collate_fn=varied, num_workers=workers, device="cuda")
    work, sums = torch.rand(2048, 2048, device="cuda"), []
    for step, batch in enumerate(loader):
        work = (work @ work).tanh()
        sums.append(batch["large"].sum())
        assert loader.state_dict()["step"] == step + 1
    assert [int(total) for total in sums] == [300_001 * n for n in range(0, 108, 4)]


@pytest.mark.parametrize("device", ["cuda:99", "abacus"])
def test_absent_device_is_refused(device):
    with pytest.raises(ShardcatError, match=f"device is '{device}'"):
        Loader(shared(), 4, device=device)
