-- It changes whenever a dataset's rows, their values or their files do.
SELECT count(*), sum(hash(s, f)), any_value((SELECT catalog_id FROM _index.meta))
FROM _index.shards s
JOIN _index.files f USING (shard_id)
WHERE s.dataset_id = {id}
