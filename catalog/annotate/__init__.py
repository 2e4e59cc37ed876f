"""`catalog annotate`: compute new columns, and keep them as per-shard Arrow sidecars."""
