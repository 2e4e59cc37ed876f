-- A dataset's table, with the columns that come from its shards' paths. Takes: table and columns.
-- It is used as a subquery, so it has no semicolon.

SELECT t.*, i.* EXCLUDE (shard_id)
FROM {table} t
LEFT JOIN (SELECT shard_id, {columns} FROM _index.inferred GROUP BY shard_id) i USING (shard_id)
