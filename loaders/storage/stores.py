"""A few operations on objects, through obstore or else pyarrow.fs. Failures are OSErrors.

Credentials come from the environment and stay in those libraries. Their messages are cut down,
because a server's answer may quote a key.
"""

import asyncio
import errno
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol, TypeVar

import pyarrow as pa

from loaders.errors import ShardcatError, reason
from loaders.storage.paths import split_url
from loaders.units import size_setting

Result = TypeVar("Result")

_OBSTORE_SCHEMES = ("s3", "s3a", "gs", "az", "abfs", "abfss")
_RETRIES = 8
_CREDENTIALS = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)
_obstore_may_hang = False


def _note_fork() -> None:
    """obstore's threads do not survive a fork, and a child that used it would hang."""
    global _obstore_may_hang
    _obstore_may_hang = "obstore" in sys.modules


os.register_at_fork(after_in_child=_note_fork)


@dataclass(frozen=True)
class Version:
    size: int
    tag: str
    """The ETag, or in a store without them, the modification time."""


class Store(Protocol):
    def head(self, key: str) -> Version: ...

    def get(self, key: str, start: int, end: int, tag: str) -> bytes:
        """A range of the version with this tag. Another version raises OSError(ESTALE)."""

    async def get_async(self, key: str, start: int, end: int, tag: str) -> bytes: ...

    def list(self, folder: str) -> Iterator[tuple[str, Version | None]]:
        """Every key below a folder, however many pages that takes."""

    def put(self, key: str, source: Path) -> None:
        """The object appears whole or not at all."""


def store_at(home: str) -> Store:
    settings = sorted(
        item for item in os.environ.items() if item[0].startswith(("AWS_", "SHARDCAT_"))
    )
    return _store(home, os.getpid(), hash(tuple(settings)))


def call(url: str, action: Callable[[Store, str], Result]) -> Result:
    home, key = split_url(url)
    store = store_at(home)
    try:
        return action(store, key)
    except ShardcatError:
        raise
    except Exception as error:
        raise as_os_error(error, url) from None


def as_os_error(error: Exception, url: str) -> OSError:
    kind, text = type(error).__name__, str(error)
    if isinstance(error, FileNotFoundError) or kind == "NotFoundError" or "NoSuchBucket" in text:
        return FileNotFoundError(errno.ENOENT, "no such object", url)
    if kind == "PreconditionError" or getattr(error, "errno", None) == errno.ESTALE:
        return OSError(errno.ESTALE, "it has been replaced", url)
    status = re.search(r"status(?: code)?:? (\d{3})", text, re.IGNORECASE)
    if re.search("PermissionDenied|Unauthenticated|ACCESS_DENIED", kind + text) or (
        status and status[1] in ("401", "403")
    ):
        return PermissionError(
            errno.EACCES, "access is denied with the credentials in the environment", url
        )
    problem = (
        f"the server answered {status[1]}"
        if status
        else "the server cannot be reached, or broke off"
    )
    return OSError(errno.EIO, problem, url)


@lru_cache(maxsize=64)
def _store(home: str, process: int, settings: int) -> Store:
    scheme = home.partition(":")[0]
    if scheme in ("s3", "s3a"):
        _need_credentials(home)
    try:
        if scheme not in _OBSTORE_SCHEMES:
            return _ArrowStore(home)
        if not _obstore_may_hang:
            return _ObStore(home)
        if scheme == "s3":
            return _ArrowStore(home)
    except ImportError as error:
        needed = "obstore" if scheme in _OBSTORE_SCHEMES else f"fsspec and its {scheme} plug-in"
        raise ShardcatError(f"Reading {home} needs {needed}. Install it with pip.") from error
    except Exception as error:
        raise ShardcatError(f"Cannot use {home}: {reason(error)}. Check the URL.") from None
    raise ShardcatError(
        f"{home} cannot be read in a process that was forked after reading it. "
        "Start workers with multiprocessing_context='spawn'."
    )


def _need_credentials(home: str) -> None:
    """obstore falls back on the instance metadata service even where that is turned off."""
    if not _is_true("AWS_EC2_METADATA_DISABLED") or _is_true("AWS_SKIP_SIGNATURE"):
        return
    if not any(all(map(os.environ.get, names)) for names in _CREDENTIALS):
        raise ShardcatError(
            f"There are no credentials for {home}, and AWS_EC2_METADATA_DISABLED is true. Set "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or for a public bucket "
            "AWS_SKIP_SIGNATURE=true."
        )


def _is_true(name: str) -> bool:
    return os.environ.get(name, "").lower() == "true"


def _endpoint() -> str:
    names = "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"
    return next(filter(None, map(os.environ.get, names)), "")


def _retries() -> int:
    chosen = size_setting("SHARDCAT_RETRIES")
    return _RETRIES if chosen is None else chosen


class _ObStore:
    def __init__(self, home: str) -> None:
        from obstore.store import from_url

        pauses = {
            "init_backoff": timedelta(seconds=0.05),
            "max_backoff": timedelta(seconds=10),
            "base": 2,
        }
        options: Any = {
            "client_options": {"allow_http": _endpoint().startswith("http://"), "timeout": "5m"},
            "retry_config": {
                "max_retries": _retries(),
                "backoff": pauses,
                "retry_timeout": timedelta(minutes=3),
            },
        }
        if home.startswith("s3") and _endpoint():
            options["endpoint"] = _endpoint()
        self._store = from_url(home, **options)

    def head(self, key: str) -> Version:
        return _version(self._store.head(key))

    def get(self, key: str, start: int, end: int, tag: str) -> bytes:
        answer = self._store.get(key, options={"range": (start, end), "if_match": f'"{tag}"'})
        if _version(answer.meta).tag != tag:  # Not every server honours If-Match.
            raise OSError(errno.ESTALE, "")
        return bytes(answer.bytes())

    async def get_async(self, key: str, start: int, end: int, tag: str) -> bytes:
        options: Any = {"range": (start, end), "if_match": f'"{tag}"'}
        answer = await self._store.get_async(key, options=options)
        if _version(answer.meta).tag != tag:
            raise OSError(errno.ESTALE, "")
        return bytes(await answer.bytes_async())

    def list(self, folder: str) -> Iterator[tuple[str, Version | None]]:
        for page in self._store.list(folder or None, chunk_size=1000):
            yield from ((item["path"], _version(item)) for item in page)

    def put(self, key: str, source: Path) -> None:
        self._store.put(key, source)


def _version(meta: Any) -> Version:
    return Version(meta["size"], (meta["e_tag"] or "").strip('"'))


class _ArrowStore:
    """Any fsspec URL, and S3 after a fork. It cannot make a read conditional, so it looks first."""

    def __init__(self, home: str) -> None:
        from pyarrow import fs

        scheme, _, self._top = home.partition("://")
        self._is_s3 = scheme == "s3"
        if self._is_s3:
            region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
            retries = fs.AwsStandardS3RetryStrategy(_retries() + 1)
            # pyarrow does not read the endpoint from the environment, and would go to Amazon.
            self._system = fs.S3FileSystem(
                region=region,
                endpoint_override=_endpoint() or None,
                retry_strategy=retries,
                anonymous=_is_true("AWS_SKIP_SIGNATURE"),
            )
        else:
            import fsspec

            system, top = fsspec.core.url_to_fs(f"{home}/")
            self._system, self._top = fs.PyFileSystem(fs.FSSpecHandler(system)), top.rstrip("/")

    def _open(self, key: str) -> tuple[pa.NativeFile, Version]:
        path = f"{self._top}/{key}"
        if self._is_s3:
            file = self._system.open_input_file(path)
            return file, Version(file.size(), file.metadata()["ETag"].decode().strip('"'))
        about = self._system.handler.fs.info(path)
        if about["type"] != "file":
            raise FileNotFoundError(path)
        marks = ("ETag", "etag", "blob_id", "mtime", "LastModified", "last_modified", "created")
        tag = next((str(about[mark]).strip('"') for mark in marks if about.get(mark)), "")
        return self._system.open_input_file(path), Version(about["size"], tag)

    def head(self, key: str) -> Version:
        return self._open(key)[1]

    def get(self, key: str, start: int, end: int, tag: str) -> bytes:
        file, version = self._open(key)
        if version.tag != tag:
            raise OSError(errno.ESTALE, "")
        return bytes(file.read_at(end - start, start))

    async def get_async(self, key: str, start: int, end: int, tag: str) -> bytes:
        return await asyncio.to_thread(self.get, key, start, end, tag)

    def list(self, folder: str) -> Iterator[tuple[str, Version | None]]:
        from pyarrow import fs

        selector = fs.FileSelector(f"{self._top}/{folder}", allow_not_found=True, recursive=True)
        for about in self._system.get_file_info(selector):
            if about.is_file:
                yield about.path.removeprefix(self._top).lstrip("/"), None

    def put(self, key: str, source: Path) -> None:
        with (
            source.open("rb") as file,
            self._system.open_output_stream(f"{self._top}/{key}", None) as out,
        ):
            shutil.copyfileobj(file, out, 8 << 20)
