"""A real distributed job is killed, and resumes on other numbers of processes."""

import json
import os
import sys
from itertools import islice
from pathlib import Path

from loaders import GroupBy, Loader
from tests.support import free_port, run_python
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
    parts = [None] * ranks
    dist.all_gather_object(parts, (batch["n"][~batch["is_padding"]].tolist(), loader.state_dict()))
    assert all(other == loader.state_dict() for _, other in parts)
    if dist.get_rank() == 0:
        print(json.dumps([n for part, _ in parts for n in part]), flush=True)
        state.write_text(json.dumps(loader.state_dict()))
        if step == int(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGKILL)
"""


def killed_job(processes, steps):
    outcome = run_python(
        *("-m", "torch.distributed.run", f"--nproc-per-node={processes}"),
        *("--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"),
        *("--run-path", "--start-method=fork"),  # So that torch is imported only once.
        *("train.py", manifest(STAGED, STAGED_SHARDS), steps),
    )
    assert "SIGKILL" in outcome.stderr, outcome.stderr
    return [json.loads(line) for line in outcome.stdout.splitlines() if line[1:2].isdigit()]


def test_job_killed_on_two_processes_resumes_on_three_and_then_on_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    monkeypatch.setenv("TMPDIR", os.getcwd())
    Path("train.py").write_text(TRAIN)
    whole, last = (
        Loader(staged(), 6, shuffle=True, seed=3, batching=GroupBy("kind")) for _ in range(2)
    )

    found = killed_job(2, steps=4) + killed_job(3, steps=len(whole))
    last.load_state_dict(json.loads(Path("state.json").read_text()))
    found += [batch["n"].tolist() for batch in last]

    assert found == [batch["n"].tolist() for batch in islice(whole.endless(), 2 * len(whole))]
