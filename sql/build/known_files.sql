-- The files that the catalog has for a dataset, in the order of their shards. Takes: id.

SELECT shard, shard_id, rows, part, root, path, format, size, mtime_ns, hash, recipe
FROM _index.shards
JOIN _index.files USING (shard_id)
WHERE dataset_id = {id}
ORDER BY shard_index;
