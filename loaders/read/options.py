"""How a manifest's rows are to be read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from loaders.media.images import Mode
from loaders.read.decode import Codecs
from loaders.read.references import AsRows, Pick

if TYPE_CHECKING:
    from loaders.media.table import Decoders


@dataclass(frozen=True)
class ReadOptions:
    columns: tuple[str, ...] | None = None
    """None is all of them."""
    picks: Mapping[str, Pick] = field(default_factory=dict)
    as_rows: AsRows | None = None
    """Makes the rows that references point at. Without it, they stay sample ids."""
    codecs: Codecs = field(default_factory=Codecs)

    @property
    def is_random(self) -> bool:
        crops = any(codec.is_random for codec in self.codecs.by_key.values())
        return crops or any(getattr(pick, "random", False) for pick in self.picks.values())


def read_options(
    columns: Sequence[str] | None,
    images: Mode,
    image_size: int | tuple[int, int] | None,
    decoders: "Decoders | None",
    refs: Mapping[str, Pick] | None,
    as_rows: AsRows,
) -> ReadOptions:
    """From the arguments of a ManifestDataset."""
    from loaders.media.table import codecs_for, default_codecs  # It imports torch.

    names = (columns,) if isinstance(columns, str) else None if columns is None else tuple(columns)
    photos, masks = default_codecs(images, image_size)
    return ReadOptions(
        names, dict(refs or {}), as_rows, Codecs(codecs_for(decoders), photos, masks)
    )
