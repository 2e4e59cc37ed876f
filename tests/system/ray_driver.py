"""Start two Ray nodes on loopback, and run on them the commands that arrive on standard input.

It is a process of its own because Ray changes signal handlers and does not survive a fork.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path
from unittest import mock

os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")

import ray
from click.testing import CliRunner
from ray.cluster_utils import Cluster

from catalog.build import run
from catalog.cli import commands
from catalog.jobs.ray_internals import without_api_server

NODE = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "object_store_memory": 80 << 20}


def wait_for(path):
    while not path.exists():
        time.sleep(0.05)


def losing(cluster, node):
    """Kill the node while it scans a shard. The other node waits for that, so it must happen."""
    scan, doomed, busy = run._scan, node.node_id, Path("busy").absolute()

    def stalling(job, team):
        if ray.get_runtime_context().get_node_id() == doomed:
            busy.touch()
            time.sleep(60)
            os._exit(1)
        wait_for(busy)
        return scan(job, team)

    def kill():
        wait_for(busy)
        cluster.remove_node(node, allow_graceful=False)

    threading.Thread(target=kill, daemon=True).start()
    return mock.patch.object(run, "_scan", stalling)


def serve(cluster, replies):
    checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}
    with without_api_server():
        cluster.add_node(**NODE, include_dashboard=False, no_monitor=True, _system_config=checks)
    for line in sys.stdin:
        folder, lose_a_node, arguments = json.loads(line)
        os.chdir(folder)
        arguments += ["--ray", cluster.address]
        if lose_a_node:
            ray.shutdown()  # So that the command connects by itself.
            with losing(cluster, cluster.add_node(**NODE)):
                result = CliRunner().invoke(commands, arguments, catch_exceptions=False)
        else:
            # Workers belong to a connection, so keeping one saves starting them again.
            if not ray.is_initialized():
                ray.init(cluster.address, log_to_driver=False)
            result = CliRunner().invoke(commands, arguments, catch_exceptions=False)
        print(
            json.dumps([result.exit_code, result.stdout, result.stderr]), file=replies, flush=True
        )


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    cluster = Cluster(enable_token_auth=False)
    try:
        serve(cluster, replies)
    finally:
        ray.shutdown()
        cluster.shutdown()
