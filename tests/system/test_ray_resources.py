"""What is asked of a Ray cluster whose nodes are small, or come and go. Ray is a stand-in."""

import sys
from types import SimpleNamespace

import pytest

from tests.support import build_numbers, column, run

HASH = ("annotate", "data", "--hash", "text", "--as", "digest", "--ray", "auto")


class Ray:
    """A task runs when its result is taken, and is ready while some node could hold it."""

    exceptions = SimpleNamespace(RayError=RuntimeError)

    def __init__(self):
        self.present, self.joining, self.node_types = [], [], []
        self.in_flight = self.most_in_flight = 0
        state = SimpleNamespace(get_cluster_config=self._cluster_config)
        self._private = SimpleNamespace(state=SimpleNamespace(state=state))

    def _cluster_config(self):
        groups = [SimpleNamespace(resources=kind, max_count=4) for kind in self.node_types]
        return SimpleNamespace(node_group_configs=groups) if groups else None

    def is_initialized(self):
        return True

    def nodes(self):
        return [{"Alive": True, "Resources": node} for node in self.present]

    def put(self, value):
        return value

    def remote(self, num_gpus, **options):
        def submit(*call):
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
            return num_gpus, call

        return lambda function: SimpleNamespace(remote=lambda *given: submit(function, *given))

    def wait(self, tasks, timeout):
        fits = any(node.get("GPU", 0) >= tasks[0][0] for node in self.present)
        assert fits or self.joining, "it would wait for ever"
        self.present, self.joining = self.present + self.joining, []
        return (tasks, []) if fits else ([], tasks)

    def get(self, task):
        self.in_flight -= 1
        function, *arguments = task[1]
        return function(*arguments)

    def cancel(self, task):
        pass


@pytest.fixture
def ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", ray := Ray())
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setattr("catalog.jobs.cluster._SECONDS_BETWEEN_LOOKS", 0)
    return ray


@pytest.mark.parametrize("gpus", ["1.5", "-1", "0.00001", "nan", "inf"])
def test_a_share_that_ray_cannot_give_is_refused(numbers, ray, gpus):
    assert "Give whole GPUs" in run(*HASH, "--gpus", gpus).failed(2)


def test_more_gpus_than_any_one_node_has_are_refused_at_once(numbers, ray):
    ray.present = ray.node_types = [{"CPU": 4, "GPU": 1}] * 2

    assert "the largest has 1" in run(*HASH, "--gpus", "2").failed()
    assert ray.most_in_flight == 0
    run(*HASH, "--gpus", "0.5").ok()


def test_a_node_that_the_autoscaler_may_start_is_waited_for(cat, numbers, ray):
    ray.present = [{"CPU": 1}]
    ray.joining = ray.node_types = [{"CPU": 4, "GPU": 2}]

    outcome = run(*HASH, "--gpus", "2")

    assert outcome.stderr.count("Waiting for one to join") == 1
    assert column(cat, "SELECT count(digest) FROM samples") == [12]


def test_more_tasks_are_sent_as_nodes_join(cat, ray):
    build_numbers(cat, shards=16, rows=1)
    ray.present, ray.joining = [{"CPU": 1}], [{"CPU": 3}]

    run(*HASH).ok()

    assert ray.most_in_flight == 12
