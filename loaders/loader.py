"""Batches from a ManifestDataset."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from loaders import tensors
from loaders.dataset import ManifestDataset
from loaders.errors import UsageError
from loaders.order.permutation import key_from, permute


class _Batches(Dataset[Any]):
    def __init__(self, dataset: ManifestDataset, collate_fn: Any) -> None:
        self.dataset, self.collate_fn = dataset, collate_fn

    def __getitem__(self, positions: Any) -> Any:
        rows, transform = self.dataset._rows, self.dataset.transform
        columns = rows.read(positions)
        if transform is None and self.collate_fn is None:
            return tensors.to_batch(columns, rows.tensor_names)
        items = tensors.to_rows(columns, rows.tensor_names)
        items = list(map(transform, items)) if transform else items
        return self.collate_fn(items) if self.collate_fn else tensors.collate(items, columns)


def _unchanged(batch: Any) -> Any:
    return batch


class Loader:
    """Batches as dicts of columns. Each pass is the next epoch, with a shuffle of its own."""

    def __init__(
        self,
        dataset: ManifestDataset,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        if batch_size < 1:
            raise UsageError(f"batch_size is {batch_size!r}. Give a positive whole number.")
        self.dataset, self.batch_size = dataset, batch_size
        self._shuffle, self._seed, self._drop_last = shuffle, seed, drop_last
        self._workers, self._collate_fn, self._device = num_workers, collate_fn, device
        self._epoch = 0

    def __len__(self) -> int:
        return (
            len(self.dataset) + (0 if self._drop_last else self.batch_size - 1)
        ) // self.batch_size

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        batches = _Batches(self.dataset, self._collate_fn)
        for batch in DataLoader(
            batches, None, sampler=self._plan(), num_workers=self._workers, collate_fn=_unchanged
        ):
            if self._device is not None:
                batch = torch.utils._pytree.tree_map_only(
                    torch.Tensor, lambda tensor: tensor.to(self._device), batch
                )
            yield batch
        self._epoch += 1

    def _plan(self) -> Iterator[Any]:
        rows, key = len(self.dataset), key_from(self._seed, self._epoch)
        for step in range(len(self)):
            positions = np.arange(step * self.batch_size, min((step + 1) * self.batch_size, rows))
            yield permute(positions, rows, key) if self._shuffle else positions
