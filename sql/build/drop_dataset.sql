-- Remove a dataset's rows, its view, and the records of its shards. Takes: id, view and table.

DELETE FROM _index.files
WHERE shard_id IN (SELECT shard_id FROM _index.shards WHERE dataset_id = {id});
DELETE FROM _index.bad_rows
WHERE shard_id IN (SELECT shard_id FROM _index.shards WHERE dataset_id = {id});
DELETE FROM _index.inferred
WHERE shard_id IN (SELECT shard_id FROM _index.shards WHERE dataset_id = {id});
DELETE FROM _index.shards WHERE dataset_id = {id};
DELETE FROM _index.bad_shards WHERE dataset_id = {id};
DROP VIEW IF EXISTS by_dataset.{view};
DROP TABLE {table};
