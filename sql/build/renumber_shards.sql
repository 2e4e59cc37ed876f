-- Record each shard's place in its dataset, where that has changed.
-- Takes: the table new_order, with shard_id, shard_index and first_row.

UPDATE _index.shards s
SET shard_index = n.shard_index, first_row = n.first_row
FROM new_order n
WHERE s.shard_id = n.shard_id AND (s.shard_index != n.shard_index OR s.first_row != n.first_row);
