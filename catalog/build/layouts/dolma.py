"""dolma's tokens: `.npy` files with no header, each beside a `.csv.gz` of where documents lie."""

from catalog.build.layouts.base import Listing
from loaders import storage


def apply(listing: Listing) -> None:
    files = set(listing.files)
    tokens = {
        path: twin
        for path in listing.files
        if path.endswith(".csv.gz") and (twin := path.removesuffix(".csv.gz") + ".npy") in files
    }
    if tokens and listing.format != "csv":
        is_bare = storage.read_range(next(iter(tokens.values())), 0, 6) != b"\x93NUMPY"
        if is_bare:
            listing.note = "dolma's tokens"
            listing.drop(tokens, "indexes of documents")
