"""Under the Trainer on two ranks: exact evaluation, filler rows, and a run that skipped no data."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import write_jsonl


def test_two_ranks_count_each_row_once(cat):
    pytest.importorskip("transformers")
    ids = [list(range(n, 2 * n + 3)) for n in range(7)]
    cat.build(write_jsonl("s.jsonl", [{"input_ids": i, "labels": [-100, *i[1:]]} for i in ids]))
    cat.manifest("SELECT sample_id, input_ids_length FROM samples", "m")
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    address = "--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    job = Path(__file__).with_name("trainer_job.py")
    command = [sys.executable, *f"{launch} {address}".split(), job]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stdout.count("all is right") == 2, done.stderr
