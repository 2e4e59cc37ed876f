"""How the page names one row."""

from dataclasses import dataclass
from typing import Annotated

import msgspec

from catalog.db.connection import scalar
from catalog.view.scope import MANIFEST, SampleId, Scope
from loaders.errors import ShardcatError
from loaders.manifest.file import Manifest


@dataclass(frozen=True)
class Address:
    id: SampleId | None = None
    at: Annotated[int, msgspec.Meta(ge=0, le=2**53)] | None = None
    """With a position in the manifest, the row has the values that training would read."""


def checked(manifest: Manifest, position: int) -> int:
    if position >= len(manifest):
        raise ShardcatError(f"{manifest.path} has only {len(manifest):,} rows.")
    return position


def id_of(scope: Scope, ask: Address) -> int:
    if scope.manifest is None or ask.at is None:
        return int(ask.id or -1)
    sql = f"SELECT sample_id FROM {MANIFEST} WHERE rowid = {checked(scope.manifest, ask.at)}"
    return int(scalar(scope.connection, sql))
