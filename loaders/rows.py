"""The rows of a manifest as columns: the shards' own, the manifest's, and the labels."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from loaders.columns import Columns, Ints, as_list, is_list
from loaders.errors import UsageError, unknown
from loaders.fileset import FileSet
from loaders.images import Decoder
from loaders.manifest.file import Locations, Manifest
from loaders.manifest.header import ColumnInfo, DatasetInfo
from loaders.order.permutation import key_from
from loaders.reader import Reader
from loaders.references import Follower, Pick
from loaders.sources import Context

LABELS = ("dataset", "source", "shard")

AsRows: TypeAlias = Callable[[Columns, Container[str]], list[dict[str, Any]]]


class Rows:
    """Decides once where each wanted column comes from, then reads them by position.

    Reference columns come as rows, made by `as_rows`. Without that they stay sample ids.
    """

    def __init__(
        self,
        manifest: Manifest,
        names: Sequence[str] | None,
        decoder: Decoder,
        picks: Mapping[str, Pick] | None = None,
        as_rows: AsRows | None = None,
    ) -> None:
        self.manifest = manifest
        refs = manifest.header.refs if as_rows else []
        names, ref_parts = _split_references(names, refs)
        all_datasets = manifest.header.datasets
        self.context = Context(
            FileSet(manifest.shards, manifest.files, all_datasets, manifest.roots)
        )
        used = set(manifest.dataset_codes[manifest.shards["selected"].to_numpy() > 0].tolist())
        datasets = [dataset for code, dataset in enumerate(all_datasets) if code in used]
        columns = [column for dataset in datasets for column in dataset.columns]
        stored = list(dict.fromkeys(column.name for column in columns))
        self._open_ended = any(dataset.unscanned for dataset in datasets)
        known = list(dict.fromkeys(["sample_id", *stored, *manifest.carried, *LABELS]))
        if names is not None:
            self._check(names, known)
        wanted = [*stored, *manifest.carried] if names is None else names
        self.names = list(dict.fromkeys(["sample_id", *wanted]))
        self._carried = [n for n in self.names if n in manifest.carried and n not in refs]
        rest = [name for name in self.names[1:] if name not in manifest.carried]
        self._labels = [name for name in rest if name in LABELS and name not in stored]
        self._own_source = names is not None and "source" in rest and "source" in stored
        # A carried column replaces a shard's scalar of the same name, but never its payload.
        self._payload_in = {
            name: np.array([_has_payload(dataset, name) for dataset in all_datasets])
            for name in self._carried
            if any(_has_payload(dataset, name) for dataset in datasets)
        }
        self.read_names = [*(name for name in rest if name not in self._labels), *self._payload_in]
        self.tensor_names = _tensor_names(columns)
        read = (
            c for d in all_datasets for c in d.columns if ref_parts or c.name in self.read_names
        )
        self.decodes_images = decoder.mode != "bytes" and any(c.kind == "image" for c in read)
        self._ref_readers: list[Reader] = []
        self._everything = names is None and self._open_ended
        self._reader = self._make_reader(None if self._everything else self.read_names, decoder)

        for name, pick in (picks or {}).items():
            if name not in refs:
                raise unknown("reference column", name, manifest.path, refs)
            if not isinstance(pick, Pick) or not is_list(manifest.schema.field(name).type):
                raise UsageError(
                    f"refs[{name!r}] must be a loaders.Pick, for a list of references."
                )
        self._followers = [
            Follower(
                manifest,
                name,
                (picks or {}).get(name),
                self._row_reader(name, parts, decoder, as_rows),
            )
            for name, parts in ref_parts.items()
            if as_rows
        ]
        self.follows_references = bool(self._followers)

    def _make_reader(
        self, names: Sequence[str] | None, decoder: Decoder, use: str = "selected"
    ) -> Reader:
        manifest = self.manifest
        codes = np.where(manifest.shards[use].to_numpy() > 0, manifest.dataset_codes, -1)
        return Reader(self.context, manifest.header.datasets, codes, names, decoder)

    def _row_reader(
        self, ref: str, names: list[str] | None, decoder: Decoder, as_rows: AsRows
    ) -> Callable[[Locations], list[dict[str, Any]]]:
        """How to read the rows that the column `ref` points at."""
        manifest, reader = self.manifest, self._make_reader(names, decoder, "referenced")
        codes = np.unique(manifest.dataset_codes[manifest.shards["referenced"].to_numpy() > 0])
        datasets = [manifest.header.datasets[code] for code in codes]
        columns = [column for dataset in datasets for column in dataset.columns]
        known = ["sample_id", *dict.fromkeys(column.name for column in columns)]
        for name in names or ():
            if datasets and name not in known and not any(d.unscanned for d in datasets):
                raise unknown("column", name, f"What {ref!r} points at", known)
        tensor_names = _tensor_names(columns)
        self._ref_readers.append(reader)

        def read(at: Locations) -> list[dict[str, Any]]:
            absent: Columns = {name: [None] * len(at) for name in names or ()}
            return as_rows(
                {"sample_id": at.ids} | absent | reader.read(at) | {"sample_id": at.ids},
                tensor_names,
            )

        return read

    def _check(self, names: Sequence[str], known: list[str]) -> None:
        if self._open_ended and not set(names) <= set(known):
            # No scan has listed these shards' columns, so the first row's shard stands in.
            first = self.manifest.locate(np.arange(min(256, len(self.manifest))))
            sample = first[np.flatnonzero(first.shards == first.shards[0])]
            known = [*known, *self._make_reader(None, Decoder("bytes")).read(sample)]
        for name in names:
            if name not in known:
                raise unknown("column", name, self.manifest.path, dict.fromkeys(known))

    def where(self, position: int) -> str:
        """The row at a position, as messages name it."""
        at, fileset = self.manifest.locate(np.array([position])), self.context.files
        return fileset.entry(int(fileset.of_part("")[at.shards[0]])).where(int(at.rows[0]))

    def is_uniform(self, columns: Columns) -> bool:
        """Whether any slice of these columns is what reading only its rows would give."""
        lists = (column for column in columns.values() if isinstance(column, list))
        alike = all(
            type(None) not in (kinds := set(map(type, c))) and not kinds & {int, float, bool}
            for c in lists
        )
        return alike and not self._open_ended

    def cache_bytes(self) -> int:
        """About how much cache one pass over the manifest fills."""
        fileset, total = self.context.files, 0.0
        for reader in (self._reader, *self._ref_readers):
            uses = self.manifest.shards["selected" if reader is self._reader else "referenced"]
            for files, share in reader.cached_files():
                used = files[files >= 0]
                touched = np.minimum(1, uses.to_numpy()[files >= 0] / fileset.piece_counts[used])
                total += share * float(fileset.table["cache_bytes"].to_numpy()[used] @ touched)
        return int(total)

    def one_position_per_piece(self) -> Ints:
        """Positions that between them touch every cached piece that the manifest reads."""
        fileset, manifest = self.context.files, self.manifest
        chosen = np.full(len(fileset.piece_file), -1)
        routes = [files for files, _ in self._reader.cached_files()]
        for start in range(0, len(manifest) if routes else 0, 1 << 20):
            positions = np.arange(start, min(start + (1 << 20), len(manifest)))
            at = manifest.locate(positions)
            for files in routes:
                here = files[at.shards] >= 0
                chosen[fileset.pieces_of(files[at.shards][here], at.rows[here])] = positions[here]
        return np.unique(chosen[chosen >= 0])

    def read(self, positions: Ints, key: int = 0) -> Columns:
        """`key` seeds the random picks among references."""
        manifest, count = self.manifest, len(positions)
        at = manifest.locate(positions)
        found = self._reader.read(at)
        carried = manifest.take(positions, self._carried) if self._carried else {}
        for name, has_payload in self._payload_in.items():
            own = has_payload[manifest.dataset_codes[at.shards]]
            if own.all():
                del carried[name]
            elif own.any():
                sides = zip(own.tolist(), as_list(found[name]), as_list(carried[name]), strict=True)
                carried[name] = [payload if is_own else value for is_own, payload, value in sides]
        for name in self._labels:
            codes, labels = manifest.label_codes(name, positions)
            found[name] = labels[codes].tolist()
        if self._own_source:
            codes, labels = manifest.label_codes("source", positions)
            pairs = zip(as_list(found.get("source", [None] * count)), labels[codes], strict=True)
            found["source"] = [label if value is None else value for value, label in pairs]
        found |= carried
        for follower in self._followers:
            found[follower.name] = follower.rows(positions, key_from(key, follower.name))
        found["sample_id"] = at.ids
        ordered = {name: found[name] if name in found else [None] * count for name in self.names}
        return ordered | found if self._everything else ordered


def _has_payload(dataset: DatasetInfo, name: str) -> bool:
    return any(column.name == name and column.payload for column in dataset.columns)


def _tensor_names(columns: Sequence[ColumnInfo]) -> set[str]:
    return {column.name for column in columns if column.kind in ("tensor", "image")}


def _split_references(
    names: Sequence[str] | None, refs: Sequence[str]
) -> tuple[list[str] | None, dict[str, list[str] | None]]:
    """Take `negatives.image` apart: the row's own columns, and what to read of each reference."""
    if names is None:
        return None, dict.fromkeys(refs)
    own: list[str] = []
    parts: dict[str, list[str] | None] = {}
    for name in names:
        ref = next((ref for ref in refs if name == ref or name.startswith(f"{ref}.")), None)
        own.append(ref or name)
        if ref is not None:
            before = parts.get(ref, [])
            parts[ref] = None if name == ref or before is None else [*before, name[len(ref) + 1 :]]
    return own, parts
