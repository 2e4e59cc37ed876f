"""What Megatron and datatrove write beside their tokens. None of it is tokens."""

from catalog.build.layouts.base import Listing
from catalog.jobs.progress import log
from loaders import storage
from loaders.errors import listed
from loaders.formats.compression import split_name
from loaders.formats.tensor import datatrove, megatron


def apply(listing: Listing) -> None:
    lost = [*_megatron(listing), *_datatrove(listing)]
    if lost:
        log.warning("Found no tokens beside the index %s. Restore them.", listed(lost, 3))


def _megatron(listing: Listing) -> list[str]:
    """Returns the indexes whose tokens are missing."""
    indexes = [path for path in listing.files if path.endswith(".idx")]
    bins = (path for path in listing.files if indexes and split_name(path)[1] == ".bin")
    if not (paired := set(map(megatron.index_of, bins)).intersection(indexes)):
        return []
    listing.set_aside(paired)
    heads = {path: storage.read_range(path, 0, 16) for path in indexes if path not in paired}
    return [path for path, head in heads.items() if head.startswith(megatron.MAGIC)]


def _datatrove(listing: Listing) -> list[str]:
    """Returns the indexes whose tokens are missing."""
    indexes = {datatrove.index_of(path) for path in listing.files if datatrove.is_tokens(path)}
    if not indexes:
        return []
    notes = [path for path in listing.files if path.endswith((".ds.index", ".ds.metadata"))]
    masks = [path for path in listing.files if path.endswith(".ds.loss")]
    listing.set_aside(notes + masks)
    if masks:
        listing.note = "without the loss masks"
    return [path for path in notes if path.endswith(".index") and path not in indexes]
