"""How a manifest's rows are to be read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from loaders.media.images import Images
from loaders.read.decoding import Codecs
from loaders.read.references import AsRows, Pick


@dataclass(frozen=True)
class ReadOptions:
    columns: tuple[str, ...] | None = None
    """None is all of them."""
    images: Images = field(default_factory=lambda: Images("bytes"))
    picks: Mapping[str, Pick] = field(default_factory=dict)
    as_rows: AsRows | None = None
    """Makes the rows that references point at. Without it, they stay sample ids."""
    codecs: Codecs = field(default_factory=Codecs)
