"""States of order version 2 go on with the same batches."""

import json

import pytest

from loaders import Budget, ByLength, GroupBy, Loader, ManifestDataset, Pack, SubBatches, Weighted
from tests.support import CHECKOUT

STORED = CHECKOUT / "tests/stored/order-v2"
RULES = {
    "by_length": ByLength(4, "seconds"),
    "budget": Budget("seconds", 1.5),
    "whole": Pack("ids", 12, whole=True),
    "sub_batches": SubBatches(3),
}


def sample_ids(loader):
    return [json.loads(json.dumps(b["sample_id"], default=lambda t: t.tolist())) for b in loader]


@pytest.mark.parametrize("name", RULES)
def test_states_resume(name):
    state, left = json.loads((STORED / "states.json").read_text())[name]
    loader = Loader(
        ManifestDataset(STORED / "rows.manifest"), 2, shuffle=True, batching=RULES[name]
    )
    loader.load_state_dict(state)
    assert sample_ids(loader) == left


CHANGED = {name: {"shuffle": True, "batching": rule} for name, rule in RULES.items()} | {
    "group_by": {"shuffle": True, "batching": GroupBy("shard")},
    "weighted": {"shuffle": Weighted("seconds", 30)},
}


@pytest.mark.parametrize("name", CHANGED)
def test_states_that_changed_their_batch_size_resume(name):
    state, left = json.loads((STORED / "changed.json").read_text())[name]
    loader = Loader(ManifestDataset(STORED / "rows.manifest"), 2, **CHANGED[name])
    loader.load_state_dict(state)
    assert sample_ids(loader) == left
