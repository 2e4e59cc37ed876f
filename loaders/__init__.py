"""Read the samples that a manifest lists, and feed them to PyTorch.

A *manifest* is an ordered list of samples, written by `catalog`. `ManifestDataset` reads its rows
from the shards where they lie. A *loader* shuffles and batches them, alike on any number of ranks.
Nothing here opens the catalog.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from loaders.errors import ShardcatError

if TYPE_CHECKING:
    from loaders.dataset import ManifestDataset
    from loaders.loader import Loader

__all__ = ["Loader", "ManifestDataset", "ShardcatError"]

# Imported on first use: `catalog` needs this package's formats, and must not wait for torch.
_HOMES = {"Loader": "loader", "ManifestDataset": "dataset"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'loaders' has no attribute {name!r}")
    return getattr(import_module(f"loaders.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
