"""Index training shards where they lie, and choose their rows with SQL.

A *catalog* is one DuckDB file. Each *dataset* in it is a named set of shards, and each of their
rows is a *sample*, a row of the view `samples`. A query over that view makes a *manifest*, which
the package `loaders` reads.
"""

from catalog.api import Catalog
from loaders.errors import ShardcatError

__all__ = ["Catalog", "ShardcatError"]
