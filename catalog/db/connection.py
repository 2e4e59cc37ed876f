"""Open the catalog file: briefly, at the right version, and with errors that name a remedy."""

import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import duckdb

from catalog.db import locks, spill, sqltext
from catalog.db.locks import CatalogFile
from catalog.db.sqltext import literal
from loaders.errors import ShardcatError, reason
from loaders.storage.atomic import scratch_for
from loaders.units import size_setting

Connection: TypeAlias = duckdb.DuckDBPyConnection

VERSION = 3
"""The newest that can be read. It has the tables of version 2, and datasets of edition 3."""
_MIGRATED = 2
"""What a write brings any catalog up to. So older releases go on with those that they can use."""
_CONFIG: dict[str, Any] = {"storage_compatibility_version": "v1.4.0"}


@contextmanager
def open_catalog(db: CatalogFile) -> Iterator[Connection]:
    if not db.path.exists():
        raise ShardcatError(
            f"There is no catalog at {db}. Make one with `catalog build`, or pass --db."
        )
    with open_if_built(db) as connection:
        if connection is None:
            raise ShardcatError(f"{db} has no datasets yet. Add one with `catalog build`.")
        yield connection


@contextmanager
def open_if_built(db: CatalogFile) -> Iterator[Connection | None]:
    """None where there is no file, or a database with only the user's own tables."""
    if not db.path.exists():
        yield None
        return
    with _using(_open(db, read_only=True), f"read {db}") as connection:
        if db.sealed:
            connection.execute("SET enable_external_access = false; SET lock_configuration = true")
        yield connection if _version(connection, db.path) else None


@contextmanager
def transaction(db: CatalogFile, sparse: bool = False) -> Iterator[Connection]:
    """One transaction, on a catalog that is created if need be. It shuts all others out.

    `sparse` says that it will insert many columns that are mostly null.
    """
    with _new_file(db.path) as scratch:
        opened = _connect(scratch, False, sparse) if scratch else _open(db, False, sparse)
        with _using(opened, f"write to {db}") as connection:
            connection.begin()
            for version in range(_version(connection, db.path) + 1, _MIGRATED + 1):
                for file in sorted((sqltext.FOLDER / "migrations").glob(f"{version:03}/*.sql")):
                    connection.execute(file.read_text(encoding="utf-8"))
            # Before any row changes, since DuckDB then refuses to alter its table.
            for (dataset_id,) in connection.execute(sqltext.script("additions")).fetchall():
                table = f"_index.rows_{dataset_id}"
                connection.execute(f"ALTER TABLE {table} ADD COLUMN IF NOT EXISTS file_key VARCHAR")
            yield connection
            connection.commit()
            if scratch:
                connection.execute("CHECKPOINT")  # Its log is not renamed with it.


def require_version(connection: Connection, version: int) -> None:
    """Make releases that read only earlier versions refuse this catalog."""
    connection.execute(f"UPDATE _index.meta SET version = {version} WHERE version < {version}")


def in_memory() -> AbstractContextManager[Connection]:
    """An empty database, for queries that need no catalog."""
    return _using(duckdb.connect(), "run a query")


def scalar(connection: Connection, sql: str, *parameters: object) -> Any:
    return connection.execute(sql, parameters).fetchall()[0][0]


@contextmanager
def registered(connection: Connection, name: str, table: object) -> Iterator[None]:
    """Make an Arrow table visible to SQL under `name`."""
    connection.register(name, table)
    yield
    connection.unregister(name)


@contextmanager
def _new_file(path: Path) -> Iterator[Path | None]:
    """Where to write a catalog that does not exist yet, or None if it does.

    DuckDB refuses a file whose header is unfinished, so a new one is written under another name.
    """
    if path.exists():
        yield None
        return
    try:
        with scratch_for(path) as scratch:
            is_new = not path.exists()
            try:
                yield scratch if is_new else None
            finally:
                Path(f"{scratch}.wal").unlink(missing_ok=True)
            if is_new:
                _put_in_place(scratch, path)
    except (OSError, duckdb.Error) as error:
        raise ShardcatError(
            f"Cannot create {path}: {reason(error)}. Free some space or pass another --db."
        ) from error


def _put_in_place(scratch: Path, path: Path) -> None:
    """Where locks fail, another process may have made a catalog meanwhile. That one must stay."""
    if not path.exists():
        Path(f"{path}.wal").unlink(missing_ok=True)  # A deleted catalog's.
        try:
            return os.link(scratch, path)  # Unlike a rename, it never replaces a file.
        except OSError as error:
            if not isinstance(error, FileExistsError):
                return os.rename(scratch, path)  # Some file systems have no links.
    raise ShardcatError(f"Another process has just created {path}. Run the command again.")


def _version(connection: Connection, path: Path) -> int:
    tables = "FROM duckdb_tables() WHERE schema_name = '_index' AND table_name = 'meta'"
    if not scalar(connection, f"SELECT count(*) {tables}"):
        return 0
    version: int = scalar(connection, "SELECT version FROM _index.meta")
    if version > VERSION:
        raise ShardcatError(
            f"{path} is a version {version} catalog, and this shardcat reads up to version "
            f"{VERSION}. Upgrade shardcat."
        )
    return version


@contextmanager
def _using(connection: Connection, purpose: str) -> Iterator[Connection]:
    try:
        with _clearing_frames(), _stopping_on_ctrl_c(connection):
            _configure(connection)
            yield connection
    except duckdb.InterruptException:
        raise KeyboardInterrupt from None
    except duckdb.OutOfMemoryException as error:
        raise ShardcatError(
            f"{reason(error)}. Raise SHARDCAT_MEMORY_LIMIT or lower SHARDCAT_THREADS."
        ) from error
    except duckdb.Error as error:
        raise ShardcatError(
            f"Cannot {purpose}: {reason(error)}. "
            "What it held before is unchanged. Check its disk, and run the command again."
        ) from error
    finally:
        with suppress(duckdb.Error):  # A failed checkpoint loses nothing: the log has it all.
            connection.close()


@contextmanager
def _stopping_on_ctrl_c(connection: Connection) -> Iterator[None]:
    """Left to itself, DuckDB waits for its other threads to finish, and raises RuntimeError."""
    before = signal.getsignal(signal.SIGINT)
    if not callable(before) or threading.current_thread() is not threading.main_thread():
        yield
        return
    raised: list[BaseException] = []

    def stop(number: int, frame: Any) -> None:
        try:
            before(number, frame)
        except BaseException as error:
            raised.append(error)
            connection.interrupt()
            raise

    signal.signal(signal.SIGINT, stop)
    try:
        yield
    except Exception:
        if raised:
            raise raised.pop() from None
        raise
    finally:
        signal.signal(signal.SIGINT, before)


@contextmanager
def _clearing_frames() -> Iterator[None]:
    """If the block fails, drop the local variables of the calls that it made.

    A notebook keeps the last exception, and so its frames. A result reader in one of them would
    keep the file locked, and a relation raises when a debugger or an error reporter prints it.
    The frame that opened the connection is still running, so it must keep neither in a variable.
    """
    seen = {id(None), id(sys.exception())}  # What the caller was handling is not ours to clear.
    try:
        yield
    except BaseException as failure:
        errors: list[Any] = [failure]
        while errors:
            if id(error := errors.pop()) not in seen:
                seen.add(id(error))
                traceback.clear_frames(error.__traceback__)
                errors += [error.__cause__, error.__context__]
        raise


def _connect(path: Path, read_only: bool, sparse: bool) -> Connection:
    if not sparse:
        return duckdb.connect(path, read_only=read_only, config=_CONFIG)
    # Nulls take full room until their row group is written, and only ATTACH sets its size.
    connection = duckdb.connect(config=_CONFIG | {"write_buffer_row_group_count": 1})
    return connection.execute(f"ATTACH {literal(str(path))} AS db (ROW_GROUP_SIZE 8192); USE db")


def _open(db: CatalogFile, read_only: bool, sparse: bool = False) -> Connection:
    _check_is_duckdb(path := db.path)
    if db.sealed:
        spill.mark_brief()
    tries, is_brief = locks.tries(db, str(db)), False
    while True:
        last_try = next(tries)
        try:
            return _connect(path, read_only, sparse)
        except duckdb.Error as error:
            holder = _holder(str(error))
            if holder is None:
                raise ShardcatError(
                    f"Cannot open {path}{'' if read_only else ' for writing'}: {reason(error)}. "
                    "Check its permissions, or pass another --db."
                ) from error
            # A brief holder may have ended since this try, and taken its mark with it.
            was_brief, is_brief = is_brief, spill.is_brief(holder)
            if last_try and not (is_brief or was_brief):
                raise locks.LockedError(
                    f"{path} is locked by {holder}. Close that or let it finish, then try again."
                ) from error


def _check_is_duckdb(path: Path) -> None:
    # By size and name alone: closing a descriptor on the file would drop this process's lock.
    if path.is_dir() or path.stat().st_size < 12288 or path.suffix in (".csv", ".parquet", ".json"):
        raise ShardcatError(f"{path} is not a DuckDB file. Pass the catalog's path as --db.")


def _holder(message: str) -> str | None:
    if found := re.search(r"lock is held in (.*?\(PID \d+\))", message):
        return found[1]
    if "different configuration" in message or "file handle conflict" in message:
        return f"another DuckDB connection of this process (PID {os.getpid()})"
    return "another process" if "Could not set lock" in message else None


def _configure(connection: Connection) -> None:
    settings = {"python_enable_replacements": "false", "arrow_large_buffer_size": "true"}
    settings["enable_progress_bar"] = "false"  # It is drawn on stdout, among the results.
    if limit := size_setting("SHARDCAT_MEMORY_LIMIT"):
        settings["memory_limit"] = literal(f"{limit}B")
    if threads := size_setting("SHARDCAT_THREADS"):
        settings["threads"] = str(threads)
    connection.execute("".join(f"SET {name} = {value};" for name, value in settings.items()))
    # By default DuckDB spills beside the catalog, which may be read-only or shared by readers.
    with suppress(ShardcatError, duckdb.Error):
        connection.execute(f"SET temp_directory = {literal(str(spill.own_folder()))}")
