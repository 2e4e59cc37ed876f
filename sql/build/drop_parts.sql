-- Forget the files of some sidecars or annotations. Takes: id (the dataset's) and $parts.

DELETE FROM _index.files
WHERE part IN $parts AND shard_id IN (SELECT shard_id FROM _index.shards WHERE dataset_id = {id});
