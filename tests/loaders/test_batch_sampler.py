"""BatchSampler brings the Loader's order and state to a stock DataLoader."""

import pytest
from torch.utils.data import DataLoader

from loaders import BatchSampler, GroupBy, Loader
from tests.support import plain
from tests.support.loading import shared, staged, values


@pytest.mark.parametrize("workers", [0, 2])
def test_batch_sampler_gives_a_stock_dataloader_the_same_batches(workers):
    dataset = staged(columns=["n", "kind"])
    options = {"shuffle": True, "batching": GroupBy("kind"), "rank": 2, "world_size": 3}
    sampler, loader = BatchSampler(dataset, 2, **options), Loader(dataset, 2, **options)
    stock = DataLoader(dataset, batch_sampler=sampler, num_workers=workers)

    for _epoch in range(2):
        batches = plain(list(stock))
        assert batches == plain(list(loader))
    assert len(stock) == len(batches)
    assert any(values(batches, "is_padding"))


def test_batch_sampler_resumes_a_state_but_restarts_after_a_break():
    sampler, other = (BatchSampler(shared(), 8, shuffle=True) for _ in range(2))
    first = next(iter(sampler))
    other.load_state_dict(sampler.state_dict())
    assert list(sampler) == [first, *other]
