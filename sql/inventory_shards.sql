-- Every shard with its identity, in the order that manifests use. Takes nothing.

SELECT s.shard_id, d.name AS dataset, s.shard, s.shard_index, s.rows,
       -- A shard that was never opened has only its size to go by.
       CASE WHEN f.hash = '' THEN 'size:' || f.size ELSE f.hash END AS hash
FROM _index.shards s
JOIN _index.datasets d USING (dataset_id)
JOIN _index.files f ON f.shard_id = s.shard_id AND f.part = ''
ORDER BY d.name, s.shard_index;
