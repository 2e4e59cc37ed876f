"""The stage after gather: put what each column's codec makes in place of its stored values.

`decoders=` names the codecs. A column of images that it does not name gets a default entry, which
is what `images=` and `image_size=` set.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np

from loaders.arrays.columns import (
    Allocate,
    Column,
    Columns,
    Found,
    Ints,
    as_list,
    copied,
    reused_bytes,
)
from loaders.arrays.parsed import UNSEEN
from loaders.errors import UsageError
from loaders.manifest.header import ColumnInfo
from loaders.media.codec import Codec, Job, Types
from loaders.media.masks import Masks, is_mask, refuse_stray_mask
from loaders.media.pillow import prepare_pillow
from loaders.media.plain import Undecoded
from loaders.media.sniff import are_images
from loaders.order.permutation import Keys
from loaders.read.blame import BAD_ROW, Provenance, blame_a_row
from loaders.read.column_decoder import ColumnDecoder, Known, Rows, Run, decoder_for
from loaders.read.gather.parts import Part

_MAY_BE_IMAGES = "image", "image?", UNSEEN


def on_cpu(codec: Codec, job: Job) -> Column:
    return codec.decode(job)


@dataclass(frozen=True)
class Codecs:
    """How rows are to be decoded."""

    by_key: Mapping[str, Codec] = field(default_factory=dict)
    """Those of `decoders=`."""
    photos: Codec = field(default_factory=Undecoded)
    """For the other columns of images."""
    masks: Codec = field(default_factory=Undecoded)
    """For those of them that are named like masks."""
    allocate: Allocate = reused_bytes
    run: Run = on_cpu

    def by_owner(self, refs: Sequence[str]) -> dict[str, "Codecs"]:
        """Those of the row's own columns under '', and those of each reference's under its name."""

        def owner(key: str) -> str:
            return next((ref for ref in refs if key.startswith(f"{ref}.")), "")

        for key, codec in self.by_key.items():
            if key in refs:
                raise UsageError(f"{key!r} is a reference. In decoders=, name '{key}.COLUMN'.")
            if codec.follows and owner(codec.follows) != owner(key):
                raise UsageError(f"{key!r} can be like only a column of its own row.")
        return {
            name: replace(self, by_key={k: c for k, c in self.by_key.items() if owner(k) == name})
            for name in ("", *refs)
        }

    def among(self, types: Types, owner: str = "") -> "Codecs":
        """For the rows of an owner, which have these columns."""
        types = {f"{owner}.{name}": kind for name, kind in types.items()} if owner else types
        return replace(self, by_key={key: c.among(types) for key, c in self.by_key.items()})

    def reads(self, wanted: Sequence[str], owner: str = "") -> list[str]:
        """The columns that are not wanted, but that the codecs of the wanted ones read."""
        starts = tuple(f"{name}." for name in wanted)
        used = (c for key, c in self.by_key.items() if f"{_bare(key, owner)}.".startswith(starts))
        names = dict.fromkeys(_bare(name, owner) for codec in used for name in codec.reads)
        return [name for name in names if name not in wanted]


def _bare(name: str, owner: str) -> str:
    """A reference's column, as its own rows name it."""
    return name.removeprefix(f"{owner}.") if owner else name


class Decoding:
    """The decoders of a manifest's own rows, or of those that one reference points at."""

    def __init__(
        self,
        codecs: Codecs,
        parts: Mapping[int, Sequence[Part]],
        *,
        owner: str = "",
        known: Known = None,
        wanted: Container[str] | None = None,
        besides: Container[str] = (),
    ) -> None:
        """`parts` are what is gathered of each dataset. The columns `besides` are not decoded.

        A key must name something `known`. It has no effect if that is not `wanted`.
        """
        prepare_pillow()
        self._codecs, self._besides, self._datasets = codecs, besides, list(parts)
        self._owner = owner
        given = (decoder_for(key, codec, owner, known) for key, codec in codecs.by_key.items())
        self._named = {d.key: d for d in given if wanted is None or d.column in wanted}
        named = self._named.values()
        self.names = frozenset(decoder.column for decoder in named)
        """This, `codecs` and `tensor_names` leave out the default entries."""
        self.codecs = [decoder.codec for decoder in named]
        changes = {name: _bare(name, owner) for codec in self.codecs for name in codec.changes}
        self._changes = {key: n for key, n in changes.items() if wanted is None or n in wanted}
        self.changed = frozenset(self._changes.values())
        """The columns that another column's codec replaces."""
        self.tensor_names = {d.column for d in named if d.codec.makes_tensors} | self.changed
        self.moving = [decoder.key for decoder in named if decoder.codec.moves]
        """The keys of the photos that are cropped at random or flipped."""
        self._open_ended = [code for code, own in parts.items() if any(p.open_ended for p in own)]
        defaults = [
            d for name, stored in _images(parts).items() if (d := self._default(name, stored))
        ]
        self._defaults = {decoder.column: decoder for decoder in defaults}
        self.views = {d.column for d in (*named, *defaults) if d.codec.takes_views and not d.path}
        """The columns whose images need not be copied out of their maps."""
        as_bytes = {d.column for d in named if d.path or not d.codec.takes_clips}
        self.clips = self.names - as_bytes - {_bare(n, owner) for c in self.codecs for n in c.reads}
        """The columns whose spans need not be made into files."""
        self.is_needed = bool(named or defaults or self._open_ended)
        self.is_costly = any(codec.is_costly for codec in self.codecs) or any(
            decoder.codec.is_costly and column.kind != UNSEEN
            for decoder in defaults
            for column in decoder.stored.values()
        )
        self._may_have_masks = codecs.masks.turns_with_photo and (
            bool(self._open_ended) or any(d.codec.turns_with_photo for d in (*named, *defaults))
        )
        self._check_followers()

    def _default(self, name: str, stored: Mapping[int, ColumnInfo]) -> ColumnDecoder | None:
        """In a dataset that is open-ended, any column may prove to hold images."""
        if name in self.names or name in self._besides:
            return None
        unseen = dict.fromkeys(self._open_ended, ColumnInfo(name, "", name, UNSEEN))
        codec = self._codecs.masks if is_mask(name) else self._codecs.photos
        return ColumnDecoder(name, codec, name, (), {**unseen, **stored})

    def _check_followers(self) -> None:
        for name, decoder in sorted(self._defaults.items()):
            # `image_size=` cuts the centre of a mask, wherever `decoders=` cuts its photo.
            if isinstance(decoder.codec, Masks) and decoder.codec.size:
                refuse_stray_mask(name, self.moving)
        for key, decoder in self._named.items():
            leader = decoder.codec.follows
            if decoder.codec.takes_column and leader and leader not in self._named:
                raise UsageError(f"{key!r} is like {leader!r}. Name that in columns= too.")

    def __call__(
        self, columns: Mapping[str, Found], keys: Callable[[], Keys], provenance: Provenance
    ) -> Columns:
        """The columns that change. A bad row raises RowError, by name.

        `keys` gives each row's source of random numbers, if a codec needs any.
        """
        # A row of a dataset that lacks the column has no pictures or boxes. That is a value too.
        whole = (d for d in self._named.values() if d.codec.takes_rows or d.codec.takes_column)
        nothing = [None] * len(provenance.datasets)
        columns = dict.fromkeys((*(d.column for d in whole), *self.changed), nothing) | dict(
            columns
        )
        decoders = [decoder for decoder in self._named.values() if decoder.column in columns]
        encoded = {decoder.column: as_list(columns[decoder.column]) for decoder in decoders}
        by_default: Columns = {}
        for name, column in columns.items():
            decoder = self._defaults.get(name)
            if decoder is None and self._open_ended:
                decoder = self._default(name, {})
            if decoder is not None:
                by_default[name] = copied(column)
                if images := self._images_in(by_default[name], decoder, provenance.datasets):
                    decoders.append(decoder)
                    encoded[name] = images
        changed: Columns = {}

        def run(decoder: ColumnDecoder) -> Columns:
            # Several keys may each name a field of one column.
            values = as_list(changed.get(decoder.column, encoded[decoder.column]))
            leader, leading = self._leader(decoder, decoders, encoded)
            codec, others = decoder.codec, {}
            for key in codec.reads:
                others[key] = as_list(columns.get(_bare(key, self._owner), nothing))
            for key in self._changes.keys() & codec.changes:
                others[key] = as_list(changed.get(name := self._changes[key], columns[name]))
            rows = Rows(values, leading, range(len(values)), keys, provenance, others)
            made = {decoder.column: self._decoded(decoder, leader, rows)}
            return made | {self._changes[key]: column for key, column in rows.changed.items()}

        # Masks come after photos, so that a damaged photo is reported under its own name.
        for decoder in sorted(decoders, key=lambda decoder: decoder.codec.turns_with_photo):
            if not decoder.codec.takes_column:
                changed |= run(decoder)
        for name, column in by_default.items():
            if name in changed and encoded[name] is not column:
                sides = zip(encoded[name], as_list(changed[name]), column, strict=True)
                changed[name] = [other if image is None else made for image, made, other in sides]
        for decoder in decoders:
            if decoder.codec.takes_column:  # It may change what the others have made.
                changed |= run(decoder)
        return by_default | changed

    def _images_in(
        self, column: Column, decoder: ColumnDecoder, datasets: Ints
    ) -> list[Any] | None:
        """The column itself if it holds images, and None if it does not.

        If it holds them in only some datasets, this is a copy with None in the others' rows.
        """
        if not isinstance(column, list):
            return None

        def holds_images(code: int) -> bool:
            if (stored := decoder.stored.get(code)) is None or stored.kind == "image":
                return stored is not None
            return bool(are_images(compress(column, (datasets == code).tolist())))

        codes = self._datasets if len(self._datasets) == 1 else np.unique(datasets).tolist()
        chosen = set(filter(holds_images, codes))
        if len(chosen) in (0, len(codes)):
            return column if chosen else None
        pairs = zip(column, datasets.tolist(), strict=True)
        return [value if code in chosen else None for value, code in pairs]

    def _leader(
        self,
        decoder: ColumnDecoder,
        decoders: list[ColumnDecoder],
        encoded: Mapping[str, list[Any]],
    ) -> tuple[ColumnDecoder | None, list[Any]]:
        """What a column is cut or turned like: the one it follows, or each row's first photo."""
        leader = self._named.get(decoder.codec.follows or "")
        if leader and leader.column in encoded:
            return leader, encoded[leader.column]
        if decoder.codec.turns_with_photo:
            photos = [each for each in decoders if each.codec.is_upright_photo and not each.path]
            rows = zip(*(encoded[photo.column] for photo in photos), strict=True)
            if firsts := [next((v for v in row if v is not None), None) for row in rows]:
                return photos[0], firsts
        return None, [None] * len(encoded[decoder.column])

    def _decoded(self, decoder: ColumnDecoder, leader: ColumnDecoder | None, rows: Rows) -> Column:
        # Another codec can change only finished pixels, so those are not left to a device.
        run = on_cpu if decoder.column in self.changed else self._codecs.run
        how, provenance = (leader, run, self._codecs.allocate), rows.provenance

        def explain(row: int, why: str) -> str:
            where = provenance.where(row, decoder.part(provenance, row))
            if decoder.key in self._named or self._may_have_masks:
                why = f"in {decoder.key!r}, {why}"
            return f"{where} cannot be read: {why}. Repair it, or {provenance.remedy}."

        try:
            return decoder.decode(rows, *how)
        except BAD_ROW as error:
            count = len(rows.values)
            blame_a_row(error, count, lambda some: decoder.decode(rows[some], *how), explain)


def _images(parts: Mapping[int, Sequence[Part]]) -> dict[str, dict[int, ColumnInfo]]:
    """The columns that may hold images, by name and then by dataset."""
    found: dict[str, dict[int, ColumnInfo]] = {}
    for code, own in parts.items():
        for column in (c for part in own for c in part.columns if c.kind in _MAY_BE_IMAGES):
            found.setdefault(column.name, {})[code] = column
    return found
