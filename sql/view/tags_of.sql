-- The tags of some samples. Takes: ids.

SELECT sample_id, list(tag ORDER BY t.rowid)
FROM samples JOIN _index.tags t USING (sample_key)
WHERE sample_id IN ({ids})
GROUP BY sample_id;
