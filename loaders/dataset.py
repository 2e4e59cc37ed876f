"""A manifest as a map-style torch Dataset."""

import copy
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from loaders import collate
from loaders.errors import ShardcatError, UsageError
from loaders.manifest.file import Manifest
from loaders.media.images import Decoder, Mode
from loaders.read.manifest_reader import ManifestReader
from loaders.read.references import Pick, picks_key
from loaders.storage import paths


class Indices(list[int]):
    """A batch from `BatchSampler`. What the rows depend on travels with it, even to a worker."""

    key = 0
    is_padding: bool | None = None


class ManifestDataset(Dataset[Any]):
    """The samples of a manifest, read from their shards on demand.

    A row is a dict of `sample_id`, the shard's columns and the manifest's. `columns` narrows what
    is read. `images` is "pil", "tensor" (uint8, CHW) or "bytes"; `image_size`, a side or (height,
    width), scales them to cover that size and crops the centre. `transform` is applied to each
    row. `refs` picks among lists of references. `roots` says where data has moved, by dataset name.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        columns: Sequence[str] | None = None,
        images: Mode = "pil",
        image_size: int | tuple[int, int] | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        refs: Mapping[str, Pick] | None = None,
        roots: Mapping[str, str | os.PathLike[str]] | None = None,
    ) -> None:
        if transform is not None and not callable(transform):
            raise UsageError(f"transform is {transform!r}. Give a function of one row.")
        self.transform = transform
        self._path = paths.absolute(path)
        self._columns = [columns] if isinstance(columns, str) else columns and list(columns)
        self._decoder = _decoder(images, image_size)
        self._picks = dict(refs or {})
        self.set_epoch(0)
        self._roots = {name: paths.absolute(folder) for name, folder in (roots or {}).items()}
        manifest = Manifest(self._path, self._roots)
        self._length, self._fingerprint = len(manifest), manifest.header.fingerprint
        self._opened: tuple[int, ManifestReader] | None = os.getpid(), self._rows_of(manifest)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        positions = np.asarray(indices)
        if not positions.size:
            return []
        if positions.dtype.kind not in "iu" or positions.ndim != 1:
            raise TypeError(f"Indices must be integers, not {positions.dtype} {positions.shape}.")
        positions = positions.astype(np.int64, copy=False)
        # Seen as unsigned, a negative index is too large as well.
        if positions.view(np.uint64).max() >= self._length:
            outside = positions[(positions < -self._length) | (positions >= self._length)]
            if len(outside):
                raise IndexError(
                    f"{self._path} has {self._length:,} rows, and no row {outside[0]:,}."
                )
            positions = positions % self._length
        rows = self._rows
        columns = rows.read(positions, indices.key if isinstance(indices, Indices) else self._key)
        if isinstance(indices, Indices) and indices.is_padding is not None:
            columns["is_padding"] = np.full(len(positions), indices.is_padding)
        items = collate.to_rows(columns, rows.tensor_names)
        return collate.transformed(items, self.transform)

    def set_epoch(self, epoch: int) -> None:
        """Redraw random picks of references. A Loader or a BatchSampler has no need of this."""
        self._key = picks_key(0, operator.index(epoch))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_opened": None}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._path!r}, {self._length:,} rows)"

    @property
    def _rows(self) -> ManifestReader:
        """This process's reader. A forked child needs its own: a lock may have been held."""
        if self._opened is None or self._opened[0] != os.getpid():
            manifest = self._opened[1].manifest if self._opened else self._reopen()
            self._opened = os.getpid(), self._rows_of(manifest)
        return self._opened[1]

    def _varied(self, **attributes: Any) -> "ManifestDataset":
        """A copy with other private attributes, and a reader to match."""
        other = copy.copy(self)
        vars(other).update(attributes)
        other._opened = os.getpid(), other._rows_of(self._rows.manifest)
        return other

    def _rows_of(self, manifest: Manifest) -> ManifestReader:
        return ManifestReader(manifest, self._columns, self._decoder, self._picks, collate.to_rows)

    def _reopen(self) -> Manifest:
        manifest = Manifest(self._path, self._roots)
        if manifest.header.fingerprint != self._fingerprint:
            raise ShardcatError(
                f"{self._path} was replaced after this dataset opened it. "
                "Give each selection its own file name, or make the dataset again."
            )
        return manifest


def _decoder(images: Mode, image_size: int | tuple[int, int] | None) -> Decoder:
    if images not in ("pil", "tensor", "bytes"):
        raise UsageError(f"images is {images!r}. Choose 'pil', 'tensor' or 'bytes'.")
    if image_size is None:
        return Decoder(images)
    if images == "bytes":
        raise UsageError("image_size needs decoded images. Pass images='pil' or 'tensor'.")
    size = tuple(image_size) if isinstance(image_size, Sequence) else (image_size, image_size)
    if len(size) != 2 or not all(isinstance(side, int) and side > 0 for side in size):
        raise UsageError(f"image_size is {image_size!r}. Give pixels, as 224 or (height, width).")
    return Decoder(images, (size[0], size[1]))
