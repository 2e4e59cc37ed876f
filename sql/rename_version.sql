-- Gives an annotation's results another version, without computing them again.
-- Takes the new version, the annotation's name, the old version and the dataset's id.

UPDATE _index.files SET recipe = $1
WHERE part = $2 AND recipe = $3
  AND shard_id IN (SELECT shard_id FROM _index.shards WHERE dataset_id = $4)
