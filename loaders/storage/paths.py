"""`os.path` for paths that may be URLs, in the places where it would mangle their `//`."""

import os
import posixpath
import re
from collections.abc import Sequence

from loaders.errors import UsageError

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*://[^/]*)(.*)", re.DOTALL)
HUB_URL = re.compile(
    r"^(?P<name>hf://(?!buckets/)(?:(?P<kind>datasets|spaces|models)/)?+(?P<repo>[^/@]+/[^/@]+))"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?P<path>/.*|)$"
)


def is_url(path: str) -> bool:
    return not path.startswith("/") and _URL.match(path) is not None


def split_url(url: str) -> tuple[str, str]:
    """`s3://bucket`, and the key after it. A local path has no first part."""
    found = _URL.match(url)
    return (found[1], found[2].lstrip("/")) if found else ("", url)


def absolute(given: str | os.PathLike[str]) -> str:
    """A path or URL from a user, in the one form that is recorded."""
    path = os.fspath(given).removeprefix("file://")
    if not is_url(path):
        return os.path.abspath(os.path.expanduser(path))
    home = split_url(path)[0]
    if re.search(r"://.*:.*@", home) or re.search(r"\?.*=", path):
        raise UsageError(
            f"The {home.partition(':')[0]}:// URL holds credentials or a query, which would be "
            "recorded. Leave them out, and set them in the environment."
        )
    return normal(path)


def normal(path: str) -> str:
    if not is_url(path):
        return os.path.normpath(path)
    home, key = split_url(path)
    return home + posixpath.normpath(f"/{key}").rstrip("/")


def resolve(folder: str, path: str) -> str:
    """`path` as seen from `folder`. It undoes `relative`."""
    return normal(path if is_url(path) else os.path.join(folder, path))


def relative(path: str, folder: str) -> str:
    """The way from `folder` to `path`, or the path itself if they are in different stores."""
    (home, key), (other, start) = split_url(path), split_url(folder)
    return os.path.relpath(f"/{key}", f"/{start}") if home == other else path


def common(folders: Sequence[str]) -> str:
    homes, keys = zip(*map(split_url, folders), strict=True)
    if len(set(homes)) > 1:
        raise UsageError("These paths are in different stores. Build one, then --add the others.")
    return normal(homes[0] + os.path.commonpath([f"/{key}" for key in keys]))
