"""Every rank may call a workload at once, and a second start writes nothing.

With $WHEEL_PYTHON, as .ci/wheel-check sets it, that Python's installed package is tested.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq

from examples import synthetic
from tests.support import image_bytes, pixels, write_parquet


def stamps(*folders):
    files = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in files}


def test_two_ranks_start_twice():
    for name in "retrieval", "preference", "protein", "tiles", "web":
        getattr(synthetic, f"write_{name}")(Path("data", name), 4, 8)
    for at, path in enumerate(Path("data/preference/logps").iterdir()):
        write_parquet(f"data/pairs/{at}.parquet", pq.read_table(path).drop_columns("logps"))
        tile = {"image_bytes": image_bytes(pixels()), "slide_path": str(at), "x": 0, "y": 0}
        write_parquet(f"data/slides/{at}.parquet", [tile] * 8)
    shutil.copy(Path(__file__).with_name("workloads_check.py"), "check.py")
    env = os.environ | {"SHARDCAT_WORK": "work", "OMP_NUM_THREADS": "1"}
    if python := env.get("WHEEL_PYTHON"):
        env.pop("PYTHONPATH", None)

    def start():
        launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
        address = "--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
        command = [python or sys.executable, *f"{launch} {address} check.py data".split()]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
        assert done.stdout.count("is right") == 2, done.stderr
        return done.stdout

    data = stamps("data")
    start()
    written = stamps("work", "selected")
    assert start().count("scanned 0 shards") == 2
    assert stamps("work", "selected").items() - written.items() == set()
    assert stamps("data") == data
