"""New Parquet, Arrow, WebDataset or Megatron shards that hold a manifest's rows in its order."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from catalog.export import tables, tars, tokens
from catalog.export.changes import Changes, without_surrogates
from catalog.jobs.progress import log
from loaders.arrays.columns import Column, Columns
from loaders.errors import ShardcatError, listed
from loaders.formats.loose.path_column import notes_in
from loaders.manifest.file import Manifest
from loaders.manifest.header import shard_positions
from loaders.media.images import Images, content_of
from loaders.read.manifest_reader import ManifestReader
from loaders.read.options import ReadOptions

_SHARD_BYTES = 256 << 20
_BATCH_BYTES = 32 << 20
_SUFFIXES = {"parquet": "parquet", "arrow": "arrow", "webdataset": "tar"}


def selected_bytes(manifest: Manifest) -> int:
    """About how large the manifest's rows are, uncompressed."""
    files, shards = manifest.files, manifest.shards
    shard_of = shard_positions(shards)[files["shard_id"].to_numpy()]
    share = shards["selected"].to_numpy() / np.maximum(shards["rows"].to_numpy(), 1)
    sizes = np.maximum(files["size"].to_numpy(), files["cache_bytes"].to_numpy())
    for at, note in notes_in(files):
        sizes[at] += note.bytes
    return int(sizes @ share[shard_of])


def rows_per_shard(manifest: Manifest, size: int = _SHARD_BYTES) -> int:
    return max(1, len(manifest) * size // max(selected_bytes(manifest), 1))


def fresh_files(
    manifest: Manifest, kind: str, shard_rows: int
) -> dict[str, Callable[[Path], object]]:
    source = manifest.path, manifest.fingerprint
    if manifest.header.refs:
        log.warning(
            "%s hold sample ids, which only the catalog can follow.", listed(manifest.header.refs)
        )
    schema = None if kind == "webdataset" else tables.export_schema(_rows(*source))
    starts = range(0, len(manifest), shard_rows)
    return {
        f"part-{number:05}-of-{len(starts):05}.{_SUFFIXES[kind]}": partial(
            _write, source, kind, schema, range(start, min(start + shard_rows, len(manifest)))
        )
        for number, start in enumerate(starts)
    }


def token_files(manifest: Manifest, shard_rows: int) -> dict[str, Callable[[Path], object]]:
    """Each file of a pair reads the rows itself, so that either can be written again alone."""
    source, chosen = (manifest.path, manifest.fingerprint), tokens.choose(manifest)
    starts = range(0, len(manifest), shard_rows)
    return {
        f"part-{number:05}-of-{len(starts):05}.{suffix}": partial(
            _write_tokens, write, source, chosen, range(len(manifest))[start : start + shard_rows]
        )
        for number, start in enumerate(starts)
        for suffix, write in (("bin", tokens.write_tokens), ("idx", tokens.write_index))
    }


def _write_tokens(
    write: Callable[[ManifestReader, tokens.Tokens, Iterator[range], Path], None],
    source: tuple[str, str],
    chosen: tokens.Tokens,
    span: range,
    target: Path,
) -> None:
    rows = _rows(*source, tuple(sorted(set(chosen.columns) - {""})))
    step = min(rows_per_shard(rows.manifest, _BATCH_BYTES), 1 << 16)
    write(rows, chosen, (span[at : at + step] for at in range(0, len(span), step)), target)


class _AsStored(Images):
    """Leaves images encoded, and `{bytes, path}` pairs whole."""

    def decode(self, values: list[Any], folder_of: Callable[[int], str]) -> Column:
        return [
            value | {"bytes": content_of(value, folder_of, at)}
            if isinstance(value, dict)
            else value
            for at, value in enumerate(values)
        ]


@lru_cache(maxsize=1)
def _rows(path: str, fingerprint: str, columns: tuple[str, ...] | None = None) -> ManifestReader:
    manifest = Manifest(path)
    if manifest.fingerprint != fingerprint:
        raise ShardcatError(f"{path} was replaced during the export. Export it to a new folder.")
    return ManifestReader(manifest, ReadOptions(columns=columns, images=_AsStored("bytes")))


def close_manifest() -> None:
    _rows.cache_clear()


def _write(
    source: tuple[str, str], kind: str, schema: pa.Schema, span: range, target: Path
) -> Changes:
    rows, changes = _rows(*source), Changes()
    step = min(rows_per_shard(rows.manifest, _BATCH_BYTES), 1 << 16)

    def batches() -> Iterator[Columns]:
        for start in span[::step]:
            columns = rows.read(np.arange(start, min(start + step, span.stop)))
            del columns["sample_id"]
            yield without_surrogates(columns, changes)

    if kind == "webdataset":
        tars.write_tar(batches(), rows.manifest.header.datasets, span.start, target)
    else:
        tables.write_table(batches(), schema, kind, target, changes)
    return changes
