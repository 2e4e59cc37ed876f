"""Where each wanted column comes from, and what decodes it. It is decided once, for all batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from loaders.arrays.columns import Array, Ints
from loaders.arrays.plain import numbers_in
from loaders.errors import ShardcatError, unknown
from loaders.manifest.file import Manifest
from loaders.manifest.header import LABELS, ColumnInfo, DatasetInfo
from loaders.manifest.token_ranges import range_names, ranged_column
from loaders.media.codec import Types
from loaders.media.image.stored_boxes import refuse_stray_boxes
from loaders.read.decode import Codecs, Decoding
from loaders.read.gather.parts import Part, parts_of
from loaders.read.gather.shards import Gatherer
from loaders.read.gather.source import Context
from loaders.read.options import ReadOptions
from loaders.read.pictures import PictureColumns
from loaders.read.references import Reference, check_picks, split_names
from loaders.storage.staged import UNCACHED

LIST_IDX = "list_idx"


@dataclass(frozen=True)
class ShardColumns:
    """What is read from shards, for the manifest's own rows or for those of one reference."""

    datasets: Ints
    """The code of each shard's dataset, or -1 if the shard is never read."""
    parts: Mapping[int, Sequence[Part]]
    """By dataset: the fields to gather, and their columns."""
    decoding: Decoding
    tensor_names: frozenset[str]

    @property
    def is_costly(self) -> bool:
        """Whether decoding, or opening a file for each row, is worth threads."""
        columns = (c for parts in self.parts.values() for part in parts for c in part.columns)
        return self.decoding.is_costly or any(column.home for column in columns)


@dataclass(frozen=True)
class ReferenceColumns:
    """What a reference column is replaced by."""

    reference: Reference
    shards: ShardColumns
    names: Sequence[str]
    """Those that were asked for, which every row has. It is empty if all are read."""
    unasked: Sequence[str]
    """Those that are read only for a codec."""
    tells_places: bool
    """Whether each row also gets LIST_IDX."""
    has_one_form: bool


@dataclass(frozen=True)
class ColumnTable:
    names: list[str]
    """Those of a batch, in its order."""
    open_ended: bool
    """After them come any others that its shards prove to have."""
    shards: ShardColumns
    carried: list[str]
    """The manifest's own. One replaces a shard's scalar of the same name, but never its payload."""
    payload_in: Mapping[str, Array]
    """For carried columns that are also payload: whether they are, in each dataset."""
    labels: list[str]
    """Those of LABELS that the manifest gives."""
    fills_source: bool
    """`source` is the shards' own column, and the label only where that is null."""
    references: list[ReferenceColumns]
    pictures: PictureColumns
    has_one_form: bool
    """Whether a row's columns and dtypes are the same whichever datasets it is read beside."""


def column_table(manifest: Manifest, options: ReadOptions) -> ColumnTable:
    """A column, a key of `decoders=` or a pick that names nothing is refused."""
    refs = manifest.header.refs if options.as_rows else []
    asked, asked_of_refs = split_names(options.columns, refs)
    codecs = options.codecs.by_owner(refs)
    codes, datasets = _in_use(manifest, "selected")
    stored = _stored(datasets)
    unscanned = any(dataset.unscanned for dataset in datasets.values())
    known = dict.fromkeys(["sample_id", *stored, *manifest.carried, *LABELS]) | stored
    given = codecs[""].by_key
    named = {*(asked or ()), *given, *(n for c in given.values() for n in (*c.reads, *c.changes))}
    if unscanned and not named <= known.keys():
        known |= {name: None for name in _first_shards_names(manifest) if name not in known}
    _check_names(manifest, asked or (), list(known))

    bounds = range_names(ranged_column(manifest.carried))
    wanted = (
        [n for n in (*stored, *manifest.carried) if n not in bounds] if asked is None else asked
    )
    names = list(dict.fromkeys(["sample_id", *wanted]))
    types = _types(known, manifest.schema) if given else {}
    own_codecs = codecs[""].among(types)
    unasked = [name for name in own_codecs.reads(names) if name in known]
    needed = [*names, *unasked]
    carried = [name for name in needed if name in manifest.carried and name not in refs]
    others = [name for name in needed[1:] if name not in manifest.carried]
    labels = [name for name in others if name in LABELS and name not in stored]
    payload_in = _payload_in(manifest, carried, datasets)
    read = [*(name for name in others if name not in labels), *payload_in]
    open_ended = asked is None and unscanned

    parts = {code: parts_of(each, None if open_ended else read) for code, each in datasets.items()}
    decoding = Decoding(
        own_codecs,
        parts,
        known=known,
        wanted=None if open_ended else names,
        besides=({*carried, *labels} - {*read}) | {*unasked},
    )
    _check_boxes(decoding, datasets, types, names)
    if options.as_rows:
        check_picks(manifest, options.picks)
    references = [
        _reference_columns(Reference(manifest, ref, options.picks.get(ref)), own, codecs[ref])
        for ref, own in asked_of_refs.items()
    ]
    return ColumnTable(
        names=names,
        open_ended=open_ended,
        shards=ShardColumns(codes, parts, decoding, _tensor_names(datasets, decoding)),
        carried=carried,
        payload_in=payload_in,
        labels=labels,
        fills_source=asked is not None and "source" in others and "source" in stored,
        references=references,
        pictures=PictureColumns(datasets.values(), options.codecs.by_key, names),
        has_one_form=(
            not (unscanned or decoding.codecs)
            and _have_one_type([column for column in _columns(datasets) if column.name in read])
            and all(reference.has_one_form for reference in references)
        ),
    )


def _reference_columns(
    reference: Reference, asked: list[str] | None, codecs: Codecs
) -> ReferenceColumns:
    codes, datasets = _in_use(reference.manifest, "referenced")
    stored = _stored(datasets)
    unscanned = any(dataset.unscanned for dataset in datasets.values())
    tells_places = LIST_IDX in (asked or ()) and LIST_IDX not in stored
    if asked and tells_places:
        asked = [name for name in asked if name != LIST_IDX]
    known = stored if datasets and not unscanned else None
    for name in asked or ():
        if known is not None and name != "sample_id" and name not in known:
            where = f"What {reference.name!r} points at"
            raise unknown("column", name, where, ["sample_id", *known])
    owner, types = reference.name, _types(stored, pa.schema([])) if codecs.by_key else {}
    codecs = codecs if known is None else codecs.among(types, owner)
    unasked = [] if asked is None else codecs.reads(asked, owner)
    read = None if asked is None else [*asked, *unasked]
    parts = {code: parts_of(dataset, read) for code, dataset in datasets.items()}
    decoding = Decoding(codecs, parts, owner=owner, known=known, wanted=asked, besides=unasked)
    _check_boxes(decoding, datasets, types, list(stored) if asked is None else asked, f"{owner}.")
    return ReferenceColumns(
        reference=reference,
        shards=ShardColumns(codes, parts, decoding, _tensor_names(datasets, decoding)),
        names=asked or [],
        unasked=unasked,
        tells_places=tells_places,
        has_one_form=(
            len(datasets) < 2
            and not (unscanned or decoding.codecs)
            and _have_one_type(_columns(datasets))
        ),
    )


def _types(known: Mapping[str, ColumnInfo | None], carried: pa.Schema) -> Types:
    own = dict(zip(carried.names, carried.types, strict=True))
    return {n: info.arrow_type if info else own.get(n, pa.null()) for n, info in known.items()}


def _check_boxes(
    decoding: Decoding,
    datasets: Mapping[int, DatasetInfo],
    types: Types,
    names: Sequence[str],
    prefix: str = "",
) -> None:
    """Programs on datasets of edition 2 may read a column of boxes that they never use."""
    if decoding.moving and any(dataset.options.edition >= 3 for dataset in datasets.values()):
        undecoded = (types.keys() & names) - decoding.names - decoding.changed
        refuse_stray_boxes(
            {prefix + name: types[name] for name in sorted(undecoded)}, decoding.moving
        )


def _in_use(manifest: Manifest, use: str) -> tuple[Ints, dict[int, DatasetInfo]]:
    """Each shard's dataset, or -1 if no row of it is "selected" or "referenced", and those used."""
    codes = np.where(numbers_in(manifest.shards[use]) > 0, manifest.dataset_codes, -1)
    used = sorted(set(codes.tolist()) - {-1})
    return codes, {code: manifest.header.datasets[code] for code in used}


def _columns(datasets: Mapping[int, DatasetInfo]) -> list[ColumnInfo]:
    return [column for dataset in datasets.values() for column in dataset.columns]


def _stored(datasets: Mapping[int, DatasetInfo]) -> dict[str, ColumnInfo]:
    return {column.name: column for column in _columns(datasets)}


def _tensor_names(datasets: Mapping[int, DatasetInfo], decoding: Decoding) -> frozenset[str]:
    return frozenset({c.name for c in _columns(datasets) if c.is_tensor} | decoding.tensor_names)


def _have_one_type(columns: Sequence[ColumnInfo]) -> bool:
    types = {(column.name, column.type) for column in columns}
    return len(types) == len(dict(types)) and not any(column.varies for column in columns)


def _payload_in(
    manifest: Manifest, carried: Sequence[str], datasets: Mapping[int, DatasetInfo]
) -> dict[str, Array]:
    def is_payload(name: str, dataset: DatasetInfo) -> bool:
        return any(column.name == name and column.payload for column in dataset.columns)

    return {
        name: np.array([is_payload(name, dataset) for dataset in manifest.header.datasets])
        for name in carried
        if any(is_payload(name, dataset) for dataset in datasets.values())
    }


def _first_shards_names(manifest: Manifest) -> list[str]:
    """Where no scan has listed the shards' columns, those of the first row's shard stand in."""
    codes, datasets = _in_use(manifest, "selected")
    parts = {code: parts_of(dataset, None) for code, dataset in datasets.items()}
    first = manifest.locate(np.arange(min(256, len(manifest))))
    sample = first[np.flatnonzero(first.shards == first.shards[0])]
    return list(Gatherer(Context(manifest), codes, parts).gather(sample, UNCACHED))


def _check_names(manifest: Manifest, names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            missing = unknown("column", name, manifest.path, known)
            raise ShardcatError(f"{missing} For a later annotation, make the manifest again.")
