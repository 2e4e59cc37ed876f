"""The seam between `annotate` and the things that it can compute."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pyarrow as pa

from catalog.annotate.expression.reading import Macro
from catalog.db.locks import CatalogFile
from catalog.db.records import Call, Dataset
from catalog.jobs.cluster import Cluster
from catalog.options import CommandOptions
from catalog.query.recipe import DEFINED_BY
from loaders.read.gather.spans import Form
from loaders.read.scan import Shard

BatchFunction = Callable[[pa.RecordBatch], Any]

STATE = " as of "
"""Starts the end of an identity that stands for all the rows that it is computed from."""


@dataclass(frozen=True)
class Scope:
    """What an annotator may look at before it is sent to the workers."""

    shards: list[Shard]
    """The dataset's. They give only the rows that --where chooses."""
    datasets: Mapping[str, Dataset]
    shards_of: Callable[[str], list[Shard]]
    macros: Callable[[], list[Macro]]
    """Lists those that are stored in the catalog, for an annotator with `CALLS_MACROS`."""
    db: CatalogFile
    """Only `prepare` may open it: `bind` may be called while it is open."""
    workers: Cluster | int | None = None


@dataclass
class Annotator(CommandOptions, ABC):
    """A dataclass whose fields are options of `annotate`. The first one chooses it.

    Its `__post_init__` sets `name`, `prefix`, `identity` and `inputs`. It is sent to every worker,
    so anything costly waits for `start`. One that runs the user's code or a model has `sources`.
    """

    DEFINITION: ClassVar[int] = 1
    """Raise it when the same call comes to give other values. It is recorded with the call."""
    IN_PROCESS: ClassVar[bool] = False
    """Other processes would not be worth their memory."""
    NULL_WARNING: ClassVar[str] = ""
    """Logged if some rows get no value, with `%s` for how many."""
    OPTIONAL: ClassVar[tuple[str, ...]] = ()
    """Results that are left out where the dataset has such a column already."""
    TAKES_PATHS: ClassVar[bool] = False
    """A column that --files named comes as its paths, and not as the files' content."""
    SPANS_AS: ClassVar[Form] = "file"
    """Whether a span that cannot be read stops the annotation, or comes as empty bytes."""
    IS_INDEXED: ClassVar[bool] = False
    """Its results are copied into the catalog, however large."""
    MACROS: ClassVar[str] = ""
    """A file of sql/ that the catalog gets with its first results."""
    CALLS_MACROS: ClassVar[bool] = False
    """Its `bind` asks for the catalog's macros, which take long to list."""
    READS_MORE: ClassVar[bool] = False
    """Its `identity` follows a file or other rows, so a query checks that they have not changed."""
    BY_ROW: ClassVar[bool] = True
    """A row's result follows from its `inputs` alone, and is reused while those are the same."""
    UNCOUNTED: ClassVar[tuple[str, ...]] = ()
    """With `sources`: the options whose change is no reason to compute anything."""

    as_: str | None
    """The name that --as gave."""
    name: str = field(init=False)
    """The annotation's name in the catalog."""
    prefix: str | None = field(init=False)
    """The name of a single result, and the prefix of several."""
    identity: str = field(init=False)
    """What it computes. Without `sources`, a different text replaces the annotation."""
    inputs: list[str] | None = field(init=False)
    """The columns that it reads. None offers it all of them.

    A batch always has `sample_id`. Name it here if results depend on it.
    """

    @property
    def reuses_rows(self) -> bool:
        return self.BY_ROW and STATE not in self.identity

    def fetch(self) -> None:
        """Download or refresh a model that is given by name. `annotate` calls it first of all."""
        return None

    def sources(self) -> dict[str, str]:
        """A digest of each piece of its code or model, such as `sources.model_files` gives.

        If it has any, the annotation is known by them and by its options other than paths, and
        `identity` only describes it. Selections call it too, without `bind`, so it must be quick,
        load nothing and stay offline. It raises ShardcatError if the files are not there.
        """
        return {}

    def was_called(self, identity: str) -> bool:
        """Whether results that have only this text, and no digests, can be its own."""
        return identity == self.identity

    def bind(self, scope: Scope) -> None:
        """Called before it is compared with the stored results. It may add to `identity`."""
        return None

    def prepare(self, scope: Scope, folder: str) -> None:
        """Work on the whole dataset, if any shard is to be done.

        Workers can read the folder, which may be a URL.
        """
        return None

    def finish(self, folder: str) -> None:
        """Called when all shards are done."""
        return None

    def stop(self) -> None:
        """Called last in the caller's process, however the run ends."""
        return None

    def continues(self, before: Call) -> bool:
        """Whether new results may join those that the recorded call `before` made.

        It is asked after `bind`, and only if some shard is to be computed, so it may be slow.
        """
        return bool(before.get(DEFINED_BY, 1) == self.DEFINITION)

    def recorded(self, call: Call, before: Call | None) -> Call:
        """The call as the catalog keeps it. `before` made the results that stay, if any do."""
        return call

    def batch_rows(self) -> int:
        """The most rows that it gets at once, unless --batch-size says."""
        return 256

    def workers_for(self, asked: Cluster | int | None) -> Cluster | int | None:
        """Where it is to run, from what the user asked for. None is one process for each core."""
        return asked

    @abstractmethod
    def start(self) -> BatchFunction:
        """Called once in each worker."""
