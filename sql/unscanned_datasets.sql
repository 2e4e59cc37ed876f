-- The datasets with a shard that was never opened, as --sidecars-only leaves them. Takes nothing.

SELECT DISTINCT dataset_id
FROM _index.shards
JOIN _index.files USING (shard_id)
WHERE hash = '';
