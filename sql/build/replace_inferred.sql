-- Record what the paths say of a dataset's shards. Takes: id, and the table new_values, with
-- shard, name and value.

DELETE FROM _index.inferred
WHERE shard_id IN (SELECT shard_id FROM _index.shards WHERE dataset_id = {id});

INSERT INTO _index.inferred
SELECT s.shard_id, n.name, n.value
FROM new_values n
JOIN _index.shards s ON s.shard = n.shard AND s.dataset_id = {id}
WHERE n.value IS NOT NULL;
