"""Which column has the labels of the one that is packed."""

import pyarrow as pa

from loaders.arrays.columns import is_list
from loaders.manifest.file import Manifest
from loaders.manifest.header import DatasetInfo
from loaders.order.batching.pack import Pack


def labels_of(manifest: Manifest, rule: Pack) -> str | None:
    """The stored column that has the packed column's labels, if one is known to."""
    used = manifest.selected_datasets
    return next((n for n in label_names(rule) if labelled(manifest, used, rule, n)), None)


def label_names(rule: Pack) -> tuple[str, ...]:
    if rule.labels != "auto":
        return () if rule.labels is None else (rule.labels,)
    names = dict.fromkeys([rule.column.replace("input_ids", "labels"), "labels"])
    return tuple(name for name in names if name != rule.column)


def labelled(manifest: Manifest, used: dict[int, DatasetInfo], rule: Pack, name: str) -> set[int]:
    """The datasets in which this column has the packed column's labels."""

    def has_them(dataset: DatasetInfo) -> bool:
        columns = {column.name: column for column in dataset.columns}
        if name not in columns or not _is_integer_list(columns[name].arrow_type):
            return False
        part, ids, usual = columns[name].part, columns.get(rule.column), columns.get("input_ids")
        are_others = ids and usual and usual.part == part != ids.part
        return not (are_others and rule.labels == "auto" and name == "labels")

    if codes := {code for code, dataset in used.items() if has_them(dataset)}:
        return codes
    is_carried = name in manifest.carried and _is_integer_list(manifest.schema.field(name).type)
    return set(used) if is_carried else set()


def _is_integer_list(kind: pa.DataType) -> bool:
    return is_list(kind) and bool(pa.types.is_integer(kind.value_type))
