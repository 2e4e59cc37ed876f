"""The options of an export. They lie apart from its writers, which are slow to import."""

from dataclasses import dataclass
from typing import Annotated

from catalog.export import KINDS
from catalog.options import COLUMNS, COUNT, Option, Parallel, one_of


@dataclass(frozen=True, kw_only=True)
class ExportRequest(Parallel):
    """What `export` is asked for."""

    as_: Annotated[
        str,
        Option(
            one_of(*KINDS),
            "What to write. `indices` lists each shard's chosen row numbers, and `mirror` copies "
            "those rows in the shards' own formats and folders. The others are new shards.",
        ),
    ] = "parquet"
    columns: Annotated[
        list[str] | None,
        Option(
            COLUMNS,
            "Write only these columns to new shards, in this order. They may include sample_id, "
            "dataset, source and shard, and REF.COL is a column of a reference.  [default: all]",
            "COL,COL",
        ),
    ] = None
    shard_rows: Annotated[
        int | None,
        Option(
            COUNT, "Rows in each fresh shard.  [default: about 256 MB, uncompressed; megatron: all]"
        ),
    ] = None
    parts: Annotated[
        list[str] | None,
        Option(
            COLUMNS,
            "Mirror only this sidecar or annotation, this dataset's shards, or `_carried`. May "
            "be repeated.  [default: all]",
            "NAME",
            flag="--part",
        ),
    ] = None
