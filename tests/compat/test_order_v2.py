"""States of order version 2 go on with the same batches."""

import json

import pytest

from loaders import Budget, ByLength, Loader, ManifestDataset, Pack, SubBatches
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
