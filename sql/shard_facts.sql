-- Each shard's name and place in its dataset: what the views of samples join their rows to.
-- Takes nothing. It is used as a subquery, so it has no semicolon.

-- The GROUP BY proves shard_id unique, so DuckDB can drop a join where nothing uses it.
SELECT shard_id, min(shard) AS shard, min(shard_index) AS shard_index, min(first_row) AS first_row
FROM _index.shards
GROUP BY shard_id
