"""A real distributed job is killed, and resumes on other numbers of processes."""

import json
import os
import sys
from itertools import islice
from pathlib import Path

import pytest

from loaders import GroupBy, Loader, ManifestDataset
from tests.support import free_port, run_python, write_arrow
from tests.support.loading import STAGED, STAGED_SHARDS, manifest, staged

TRAIN = """
import json, os, signal, sys
from pathlib import Path
import torch.distributed as dist
import loaders

dist.init_process_group("gloo")
ranks, state = dist.get_world_size(), Path("state.json")
loader = loaders.Loader(
    loaders.ManifestDataset(sys.argv[1]), 6 // ranks, shuffle=True, seed=3,
    batching=loaders.GroupBy("kind"), num_workers=ranks - 1,
)
if state.exists():
    loader.load_state_dict(json.loads(state.read_text()))
for step, batch in enumerate(loader.endless(), 1):
    parts, is_filler = [None] * ranks, any(batch.get("is_padding", ()))
    dist.all_gather_object(parts, ([] if is_filler else batch["n"].tolist(), loader.state_dict()))
    assert all(other == loader.state_dict() for _, other in parts)
    if dist.get_rank() == 0:
        print(json.dumps([n for part, _ in parts for n in part]), flush=True)
        state.write_text(json.dumps(loader.state_dict()))
        if step == int(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGKILL)
"""


def killed_job(processes, steps, path=None):
    outcome = run_python(
        *("-m", "torch.distributed.run", f"--nproc-per-node={processes}"),
        *("--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"),
        *("--run-path", "--start-method=fork"),  # So that torch is imported only once.
        *("train.py", path or manifest(STAGED, STAGED_SHARDS), steps),
    )
    assert "SIGKILL" in outcome.stderr, outcome.stderr
    return [json.loads(line) for line in outcome.stdout.splitlines() if line[1:2].isdigit()]


@pytest.fixture(autouse=True)
def script(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    monkeypatch.setenv("TMPDIR", os.getcwd())
    Path("train.py").write_text(TRAIN)


def test_job_killed_on_two_processes_resumes_on_three_and_then_on_one():
    whole, last = (
        Loader(staged(), 6, shuffle=True, seed=3, batching=GroupBy("kind")) for _ in range(2)
    )

    found = killed_job(2, steps=4) + killed_job(3, steps=len(whole))
    last.load_state_dict(json.loads(Path("state.json").read_text()))
    found += [batch["n"].tolist() for batch in last]

    assert found == [batch["n"].tolist() for batch in islice(whole.endless(), 2 * len(whole))]


def test_a_killed_job_goes_on_with_a_new_mix_and_is_killed_again(cat):
    def add(name, numbers):
        cat.build(write_arrow(f"{name}/0.arrow", {"n": numbers}).parent)
        cat.manifest(f"SELECT sample_id, n % 2 AS kind FROM by_dataset.{name}", f"{name}.manifest")

    add("bad", range(100, 140))
    add("kept", range(40))
    cat.mix({"bad.manifest": 1, "kept.manifest": 1}, "first")
    before = [n for batch in killed_job(2, 5, "first") for n in batch]
    cat.drop("bad")
    add("new", range(200, 210))
    cat.mix({"kept.manifest": 2, "new.manifest": 1}, "second", after={"first": "state.json"})
    planned = Loader(ManifestDataset("second"), 6, shuffle=True, seed=3, batching=GroupBy("kind"))

    found = killed_job(3, 2, "second") + killed_job(2, len(planned) - 2, "second")

    assert found == [batch["n"].tolist() for batch in planned]
    later = [n for batch in found for n in batch]
    assert sorted(n for n in before + later if n < 100) == list(range(40))
    assert {n for n in later if n >= 100} == set(range(200, 210))
