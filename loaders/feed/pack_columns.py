"""Which columns a packed batch is made of. It is decided once, from the manifest's header."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from loaders.arrays.columns import Array
from loaders.errors import ShardcatError, UsageError
from loaders.feed.pack import FLASH_KEYS
from loaders.feed.pack_labels import label_names, labelled
from loaders.manifest.header import DatasetInfo
from loaders.order.batching.pack import MADE, Pack
from loaders.read.decode import on_cpu
from loaders.read.handle import Handle

_MODEL_INPUTS = "attention_mask", "token_type_ids"
"""A model would take a list under these names for its own tensor."""


@dataclass(frozen=True)
class PackColumns:
    rule: Pack
    labels: tuple[str, ...]
    """The names that labels may have in a row. The first that rows have is taken."""
    needs_labels: Array
    """For each of the manifest's shards, whether its rows must have them."""
    others: tuple[str, ...]
    """Those that come with a value for each document."""

    @property
    def per_token(self) -> tuple[str, ...]:
        also = (name for name in self.rule.also or () if name != "labels")
        return self.rule.column, *self.labels, *also


def pack_columns(handle: Handle, rule: Pack, has_items: bool) -> tuple[PackColumns, Handle]:
    """Also gives what reads just those. With `has_items`, users' code gets rows as it asked."""
    manifest, options = handle.reader.manifest, handle.options
    used = manifest.selected_datasets
    if not rule.whole:
        _refuse_unmarked_ends(used.values(), rule.column)
    names = label_names(rule)
    found = {name: codes for name in names if (codes := labelled(manifest, used, rule, name))}
    first, codes = next(iter(found.items()), (None, set()))
    if strays := set().union(*found.values()) - codes:
        raise UsageError(
            f"The labels of {rule.column!r} are {first!r} in {used[min(codes)].name!r}, and "
            f"'labels' in {used[min(strays)].name!r}. Give them one name, or pass Pack's labels=."
        )
    needs_labels = np.isin(manifest.dataset_codes, list(codes))
    if rule.labels != "auto" and names and not codes:
        needs_labels[:] = True  # They were asked for, and only the rows can tell.

    left_out = {*MADE, *FLASH_KEYS, *_MODEL_INPUTS, "labels", rule.column, *(rule.also or ())}
    labels = (first,) if first else names if has_items or needs_labels.any() else ()
    left_out |= {*labels}
    component = ["component"] if "component" in manifest.carried else []
    named = options.columns or handle.reader.pictures.names
    asked = [name for name in (*component, *named) if name not in left_out]
    # "negatives.text" is asked for, and comes under "negatives".
    given = (*component, *(handle.reader.names if options.columns else named))
    others = dict.fromkeys(name for name in given if name not in left_out)
    columns = PackColumns(rule, labels, needs_labels, tuple(others))
    if has_items:
        return columns, handle

    def reading(columns: PackColumns) -> tuple[PackColumns, Handle]:
        wanted = *columns.per_token, *asked
        # A document's picture is handed over by itself, and so not through the GPU's decoder.
        codecs = replace(options.codecs, run=on_cpu)
        return columns, handle.with_options(
            replace(options, columns=tuple(dict.fromkeys(wanted)), codecs=codecs)
        )

    if not labels and any(dataset.unscanned for dataset in used.values()):
        for name in names:
            with suppress(ShardcatError):  # Only a look at a shard tells if it has the column.
                return reading(replace(columns, labels=(name,)))
    return reading(columns)


def _refuse_unmarked_ends(datasets: Iterable[DatasetInfo], name: str) -> None:
    for dataset in datasets:
        if any(column.name == name and column.lacks_ends for column in dataset.columns):
            raise UsageError(
                f"Pack would join the {name!r} of {dataset.name!r} with no token between "
                "documents, so a model would never learn to stop. Tokenize with --eos or --bos, "
                "or with --no-eos to keep these ids, and make the manifest again."
            )
