"""The seam for all decoding: a codec turns a batch's contents into a column."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, TypeAlias

import pyarrow as pa

from loaders.arrays.columns import Allocate, Array, Column, Columns
from loaders.errors import UsageError, reason, unknown

Types: TypeAlias = Mapping[str, pa.DataType]
"""A row's columns, named as in `decoders=`. A type that is not known is null."""


@dataclass(frozen=True)
class Job:
    contents: list[Any]
    """At least one. They are bytes, unless the codec takes any value. None is not among them."""
    draws: Array
    """Uniform numbers in [0, 1), with a row for each content."""
    leaders: list[Any]
    """For each, the content of the column that the codec follows, or of its photo, or None."""
    allocate: Allocate
    others: Mapping[str, list[Any]] = field(default_factory=dict)
    """By column that the codec `reads` or `changes`: for each content, its row's value."""
    changed: Columns = field(default_factory=dict)
    """Where the codec puts the columns that it `changes`."""

    def subset(self, places: list[int]) -> "Job":
        def some(values: list[Any]) -> list[Any]:
            return [values[at] for at in places]

        return replace(
            self,
            contents=some(self.contents),
            draws=self.draws[places],
            leaders=some(self.leaders),
            others={name: some(values) for name, values in self.others.items()},
        )


class Codec:
    takes_any_value = False
    """It is given text, lists and structs as they are, and not just the bytes in them."""
    takes_text = False
    """Text is given to it as UTF-8, and not refused."""
    takes_arrays = False
    """It is given arrays that their format has parsed already, as a tar's `.npy` members are."""
    takes_pairs = False
    """A `{bytes, path}` pair is given whole, with its bytes filled in."""
    takes_clips = False
    """A row's span is given as a `Clip`, which it seeks in, and not as the bytes of a new file."""
    takes_rows = False
    """A content is the list of all of one row's pictures, and may be empty."""
    takes_column = False
    """The contents are the column's values, one for each row, with None among them."""
    skips_other_values = False
    """What is not bytes stays as it is, and is not refused."""
    turns_with_photo = False
    """It follows no column, but is given its row's photo, for the EXIF orientation."""
    is_costly = True
    """It does enough work outside the GIL to be worth threads."""
    makes_tensors = True
    """Its arrays are to become tensors, even in lists."""
    runs_python = False
    """It is a user's own code."""

    @property
    def takes_views(self) -> bool:
        """Whether it may be given memoryviews of files, which saves a copy."""
        return False

    @property
    def draws(self) -> int:
        """How many random numbers it needs for each content."""
        return 0

    @property
    def is_random(self) -> bool:
        return bool(self.draws)

    @property
    def follows(self) -> str | None:
        """The column whose random numbers it shares."""
        return None

    @property
    def is_upright_photo(self) -> bool:
        """Whether it turns photos by their EXIF, so that their masks must turn too."""
        return False

    @property
    def moves(self) -> bool:
        """Whether it crops photos at random or flips them, so that what marks them must follow."""
        return False

    @property
    def reads(self) -> Sequence[str]:
        """Other columns whose stored values it is given, or None where a row has no such column.

        They are read even if they are not asked for, and then do not reach the batch.
        """
        return ()

    @property
    def changes(self) -> Sequence[str]:
        """Other columns that it replaces, if it `takes_column`.

        It is given those that are asked for, after their own codecs have run.
        """
        return ()

    def among(self, types: Types) -> "Codec":
        """The codec for rows with these columns. This is where to refuse a name, or to find one.

        It is not called if the rows may have any columns.
        """
        return self

    def decode(self, job: Job) -> Column:
        """A bad content raises RowError."""
        raise NotImplementedError


def require_columns(option: str, names: Iterable[str], types: Types) -> None:
    for name in names:
        if name not in types:
            raise unknown("column", name, f"For {option}, a row", types)


def library(name: str, extra: str, work: str = "") -> Any:
    try:
        return import_module(name)
    except (ImportError, OSError) as error:
        raise UsageError(
            f"{work or f'Decoding {extra}'} needs {name} ({reason(error)}): "
            f"pip install 'shardcat[{extra}]'"
        ) from None
