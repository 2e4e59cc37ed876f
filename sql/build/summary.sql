-- A dataset's rows, and how many of them are bad, by format and split. Takes: id.

SELECT f.format, i.value AS split, sum(s.rows)::BIGINT, sum(s.rows - g.rows)::BIGINT
FROM _index.shards s
JOIN _index.good_shards g USING (shard_id)
JOIN _index.files f ON f.shard_id = s.shard_id AND f.part = ''
LEFT JOIN _index.inferred i ON i.shard_id = s.shard_id AND i.name = 'split'
WHERE s.dataset_id = {id}
GROUP BY ALL
ORDER BY sum(s.rows) DESC, f.format, split;
