-- For each dataset and annotation: the shards with rows that have no result, and those rows.

SELECT s.dataset_id, p.part, count(*), sum(s.rows)::BIGINT
FROM _index.shards s
JOIN (SELECT DISTINCT dataset_id, part FROM _index.columns WHERE part != '') p USING (dataset_id)
ANTI JOIN _index.files f ON f.shard_id = s.shard_id AND f.part = p.part
WHERE s.rows > 0
GROUP BY ALL
ORDER BY ALL
