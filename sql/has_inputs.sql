-- Whether any result of an annotation was computed from a sidecar or another annotation.
-- Takes: a dataset's id, and the annotation's name.

SELECT count(*) > 0
FROM _index.files
JOIN _index.shards USING (shard_id)
WHERE dataset_id = ? AND part = ? AND contains(extra, '"inputs": {{"')
