"""What the tests of runs that change share."""

from itertools import islice

from loaders import Loader, ManifestDataset
from tests.support.loading import values

SOURCES = {"web": range(60), "code": range(100, 124), "wiki": range(200, 209)}
"""Each dataset's rows, by their `n`."""


def tokens_of(n):
    """No token is 0 or comes twice, and a row's first ends in 0."""
    return [10 * (n + 1) + at for at in range(1 + n * 7 % 9)]


def weights_for(sources, **weights):
    return {sources.path.with_name(f"{name}.manifest"): w for name, w in weights.items()}


def train(manifest, steps, batch_size=4, **options):
    """The rows that so many steps give, and the state after them."""
    loader = Loader(ManifestDataset(manifest), batch_size, **{"shuffle": True} | options)
    return values(islice(loader.endless(), steps)), loader.state_dict()


def listed_in(manifest):
    return values(Loader(ManifestDataset(manifest), 1000))
