"""The shuffles and batching rules that users choose from."""

from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

from loaders.errors import UsageError
from loaders.units import whole_number


def _settle(rule: object, *fields: str) -> None:
    for field in fields:
        name = f"{type(rule).__name__}'s {field}"
        object.__setattr__(rule, field, whole_number(name, getattr(rule, field)))


@dataclass(frozen=True)
class Shards:
    """Shuffle the order of shards, and leave the rows of each in place."""


@dataclass(frozen=True)
class Blocks:
    """Shuffle blocks of `rows` neighbouring rows, then mix the rows of `window` blocks at a time.

    Reads stay local, which suits cold or remote storage.
    """

    rows: int
    window: int = 16

    def __post_init__(self) -> None:
        _settle(self, "rows", "window")


@dataclass(frozen=True)
class GroupBy:
    """Draw each global batch from rows that agree in `column`.

    Groups are interleaved in proportion to their sizes, or else come one after another.
    """

    column: str
    interleave: bool = True


@dataclass(frozen=True)
class ByLength:
    """Batch rows of like length together, within each `window` of batches."""

    window: int = 64
    column: str = "tokens"

    def __post_init__(self) -> None:
        _settle(self, "window")


@dataclass(frozen=True)
class Pack:
    """Join the token lists in `column` and cut them into sequences of `length`.

    Batches also have `labels`, `position_ids` and `cu_seqlens`. `batch_size` counts sequences.
    """

    column: str
    length: int
    pad_id: int = 0

    def __post_init__(self) -> None:
        _settle(self, "length")
        object.__setattr__(self, "pad_id", whole_number("Pack's pad_id", self.pad_id, -(2**63)))


Shuffle: TypeAlias = bool | Shards | Blocks
Batching: TypeAlias = GroupBy | ByLength | Pack | None

_BY_NAME = {rule.__name__: rule for rule in (Shards, Blocks, GroupBy, ByLength, Pack)}


@dataclass(frozen=True)
class Options:
    global_batch_size: int
    shuffle: Shuffle
    seed: int
    batching: Batching
    drop_last: bool

    def __post_init__(self) -> None:
        if not isinstance(self.shuffle, bool | Shards | Blocks):
            raise UsageError(
                f"shuffle is {self.shuffle!r}. Give True, False, Shards() or Blocks(rows, window)."
            )
        if not isinstance(self.batching, GroupBy | ByLength | Pack | None):
            raise UsageError(
                f"batching is {self.batching!r}. Give GroupBy(...), ByLength(...) or Pack(...)."
            )


def to_json(rule: Shuffle | Batching) -> Any:
    return rule if rule is None or isinstance(rule, bool) else {type(rule).__name__: asdict(rule)}


def from_json(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    ((name, fields),) = value.items()
    return _BY_NAME[name](**fields)
