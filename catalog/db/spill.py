"""Each process's own scratch folder, where DuckDB spills. Later processes remove a killed one's."""

import os
import re
import shutil
import socket
from contextlib import suppress
from pathlib import Path

from loaders.errors import ShardcatError
from loaders.storage.scratch import scratch_folder

_BRIEF = "brief"


def folder_of(pid: int | str) -> Path:
    return scratch_folder() / f"duckdb-{socket.gethostname()}-{pid}"


def own_folder() -> Path:
    """It may not exist yet. Those of killed processes are removed on the way."""
    prefix = folder_of("")
    for folder in prefix.parent.iterdir():
        if (pid := folder.name.removeprefix(prefix.name)).isdigit():
            try:
                os.kill(int(pid), 0)
            except ProcessLookupError:
                shutil.rmtree(folder, ignore_errors=True)
            except PermissionError:
                continue
    return folder_of(os.getpid())


def private_folder() -> Path:
    """`own_folder`, made so that other users cannot read it."""
    (folder := own_folder()).mkdir(0o700, exist_ok=True)
    return folder


def mark_brief() -> None:
    """Tell other processes that this one holds no lock for long."""
    (private_folder() / _BRIEF).touch()


def is_brief(holder: str) -> bool:
    """Of the process that DuckDB names as the holder of a lock."""
    if (found := re.search(r"\(PID (\d+)\)", holder)) and int(found[1]) != os.getpid():
        with suppress(ShardcatError, OSError):
            return (folder_of(found[1]) / _BRIEF).exists()
    return False
