"""The seam between `annotate` and the things that it can compute."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import pyarrow as pa

BatchFunction = Callable[[pa.RecordBatch], Any]

ATTRIBUTES = " with the attributes "
"""Starts the end of an identity that older catalogs lack. They match any attributes, once."""


@dataclass(frozen=True)
class Flag:
    """An option of the command, and the keyword of `Catalog.annotate` with the same name."""

    name: str
    metavar: str
    help: str
    type: type = str
    required: bool = True

    def __str__(self) -> str:
        return "--" + self.name.replace("_", "-")


class Annotator(Protocol):
    """It is sent to every worker, so anything costly waits for `start`."""

    FLAGS: ClassVar[tuple[Flag, ...]]
    """The first one chooses this annotator."""
    IN_PROCESS: ClassVar[bool] = False
    """Other processes would not be worth their memory."""
    NULL_WARNING: ClassVar[str] = ""
    """Logged if some rows get no value, with `%s` for how many."""
    OPTIONAL: ClassVar[tuple[str, ...]] = ()
    """Results that are left out where the dataset has such a column already."""
    TAKES_PATHS: ClassVar[bool] = False
    """A column that --files named comes as its paths, and not as the files' content."""

    name: str
    """The annotation's name in the catalog."""
    prefix: str | None
    """The name of a single result, and the prefix of several."""
    identity: str
    """What it computes. Catalogs store this text, and a different one replaces the annotation."""
    inputs: list[str] | None
    """The columns that it reads. None offers it all of them."""

    def __init__(self, as_: str | None, **flags: Any) -> None: ...

    def start(self) -> BatchFunction:
        """Called once in each worker."""
