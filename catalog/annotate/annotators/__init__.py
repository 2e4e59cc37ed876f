"""What `annotate` can compute. Each module holds one `base.Annotator`."""

from collections.abc import Mapping
from typing import Any

from catalog.annotate.annotators.base import Annotator
from catalog.annotate.annotators.chat import Chat
from catalog.annotate.annotators.clusters import Clusters
from catalog.annotate.annotators.count_tokens import CountTokens
from catalog.annotate.annotators.function import Function
from catalog.annotate.annotators.hash import Hash
from catalog.annotate.annotators.image_info import ImageInfo
from catalog.annotate.annotators.join import Join
from catalog.annotate.annotators.media_info import MediaInfo
from catalog.annotate.annotators.neighbors import Neighbors
from catalog.annotate.annotators.overlap import Overlap
from catalog.annotate.annotators.text_stats import TextStats
from catalog.annotate.annotators.tokenize import Tokenize
from loaders.errors import UsageError

ANNOTATORS: tuple[type[Annotator], ...] = (
    CountTokens,
    Tokenize,
    Chat,
    Hash,
    ImageInfo,
    MediaInfo,
    TextStats,
    Overlap,
    Clusters,
    Neighbors,
    Function,
    Join,
)
FLAGS = {flag.name: flag for kind in ANNOTATORS for flag in kind.FLAGS}
CHOICES = ", ".join(str(kind.FLAGS[0]) for kind in ANNOTATORS)


def flags_in(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the annotators that these arguments of `Catalog.annotate` give."""
    values = ((name, options.get(name)) for name in FLAGS)
    return {name: value for name, value in values if value is not None and value is not False}


def choose_annotator(options: Mapping[str, Any]) -> Annotator:
    """The annotator that these arguments of `Catalog.annotate` ask for."""
    given = flags_in(options)
    chosen = [kind for kind in ANNOTATORS if kind.FLAGS[0].name in given]
    if len(chosen) != 1:
        raise UsageError(f"Give one of {CHOICES}.")
    own, name = chosen[0].FLAGS, options.get("as_")
    if missing := [flag for flag in own if flag.required and flag.name not in given]:
        raise UsageError(f"{own[0]} and {missing[0]} go together. Give both.")
    if strays := given.keys() - {flag.name for flag in own}:
        raise UsageError(f"{FLAGS[min(strays)]} does not go with {own[0]}. Leave it out.")
    if name is not None and not (name.strip() and name.isprintable()):
        raise UsageError(f"{name!r} cannot be a name. Use visible characters.")
    return chosen[0](name, **given)
