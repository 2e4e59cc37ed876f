"""What `catalog view` was started with, and what its jobs give."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from catalog.db.locks import CatalogFile

Message: TypeAlias = dict[str, Any]
"""JSON. The page merges each into those before it: lists are appended, and objects united."""
Messages: TypeAlias = Iterator[Message]


@dataclass(frozen=True)
class Session:
    db: CatalogFile
    manifest: str | None
    state: str | None
    tokenizer: str | None
    """A tokenizer.json, for ids whose own is not recorded."""
    time_limit: int
    """The seconds that a job may go without a message."""
    file: Path | None = None
    """Where a job is to leave a file, for the server to send."""
