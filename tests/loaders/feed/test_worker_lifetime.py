"""Workers last as long as their Loader, and stop cleanly on a break, an error or Ctrl-C."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pytest

from loaders import Loader
from tests.support import child_environment, image_bytes, pixels, run_python, write_tar
from tests.support.loading import manifest, shared, start_method, values

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def with_pid(row):
    return {"n": row["n"], "pid": os.getpid()}


def children():
    return {child.pid for child in multiprocessing.active_children()}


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


def is_loaders(thread):
    """Those that call stores stay, idle, for the life of the process."""
    return thread.name.startswith("shardcat") and thread.name != "shardcat-store"


def test_break_stops_threads():
    loader = Loader(shared(), 2, num_workers=2)
    for _batch in loader.endless():
        break
    assert not [thread for thread in threading.enumerate() if is_loaders(thread)]


def test_pass_left_unfinished_at_exit_says_nothing(cat):
    write_tar("data/s.tar", {f"{n}.jpg": image_bytes(pixels(n), "JPEG") for n in range(9)})
    cat.build("data")
    cat.manifest("SELECT sample_id FROM samples", "m.manifest")
    dataset = "loaders.ManifestDataset('m.manifest', images='tensor')"
    script = f"batches = loaders.Loader({dataset}, 2, num_workers=2).endless(); next(batches)"
    # A function ties the script's names into a cycle, which is collected late.
    result = run_python("-c", f"import loaders\n{script}\ndef train(): pass")
    assert (result.status, result.stderr) == (0, "")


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


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ctrl_c_may_be_caught_and_otherwise_leaves_no_workers():
    Path("train.py").write_text(INTERRUPTED)
    with subprocess.Popen(
        [sys.executable, "train.py", manifest()],
        env=child_environment(),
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


KILLED = """
import os, sys, time, loaders

def padded(row):
    return {"pid": os.getpid(), "text": os.urandom(50_000).hex()}

loader = loaders.Loader(loaders.ManifestDataset(sys.argv[1], transform=padded), 1, num_workers=2)
pids, batches = set(), loader.endless()
while len(pids) < 2:
    pids.add(int(next(batches)["pid"]))
time.sleep(0.3)
print(*pids, flush=True)
os.kill(os.getpid(), 9)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_workers_with_batches_to_send_end_when_their_loader_is_killed():
    command = [sys.executable, "-c", KILLED, manifest()]
    with subprocess.Popen(command, env=child_environment(), stdout=subprocess.PIPE) as child:
        pids = list(map(int, child.stdout.readline().split()))
        try:
            child.communicate(timeout=20)  # It returns once every worker has closed the pipe.
        except subprocess.TimeoutExpired:
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            raise
    assert (len(pids), child.returncode) == (2, -signal.SIGKILL)
