"""Where a workload keeps its catalog and manifests, and how it spells names in SQL."""

import glob
import hashlib
import os
import stat
from array import array
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from catalog import Catalog, ShardcatError

PathLike: TypeAlias = str | os.PathLike[str]


class Work:
    """A catalog for one corpus. Any number of processes may use it at once."""

    def __init__(self, given: PathLike | None, workload: str, *corpus: object) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        home = given or os.environ.get("SHARDCAT_WORK") or cache / "shardcat"
        self.folder = Path(home).expanduser().absolute() / f"{workload}-{digest(*corpus)}"
        self.catalog = Catalog(self.folder / "catalog.duckdb", wait=True)

    def build(self, patterns: list[str], name: str, **options: Any) -> int:
        """Index plain files or globs, unless their listing is that of the last build.

        Returns how many shards were scanned.
        """
        listing, note = _listing(patterns), self.folder / f"{name}.listing"
        seen = digest(listing, options)
        with suppress(OSError):
            if listing and self.catalog.path.exists() and note.read_text() == seen:
                return 0
        with suppress(OSError):
            note.unlink()
        try:
            report = self.catalog.build(patterns, name=name, **options)
        except ShardcatError as error:
            raise ShardcatError(str(error).replace("--skip-bad ", "skip_bad=True ")) from error
        with suppress(OSError):
            note.write_text("" if report.bad else seen)
        return report.scanned

    def manifest(self, sql: str, **options: Any) -> Path:
        """Written by the first to ask for it, and again when the data has changed."""
        path = self.folder / f"{digest(sql, options)}.manifest"
        return Path(self.catalog.manifest(sql, path, reuse=True, **options))

    def columns(self, dataset: str) -> list[str]:
        """As SQL has them: one that is payload is there as `<name>_length`."""
        names: list[str] = self.catalog.query(f'FROM by_dataset."{dataset}" LIMIT 0').column_names
        return names


def _listing(patterns: list[str]) -> str:
    """A digest of names, sizes and times. It is empty where these cannot all be had."""
    total = hashlib.sha256()
    for pattern in patterns:
        paths = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
        try:
            stats = list(map(os.stat, paths := sorted(paths)))
        except OSError:
            return ""
        if not paths or any(stat.S_ISDIR(each.st_mode) for each in stats):
            return ""
        total.update(os.fsencode("\0".join(paths)))
        total.update(array("q", [s.st_size for s in stats] + [s.st_mtime_ns for s in stats]))
    return total.hexdigest()


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


def absolute(path: PathLike) -> str:
    text = os.path.expanduser(path)
    return text.rstrip("/") if "://" in text else os.path.abspath(text)


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
