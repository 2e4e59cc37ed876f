-- Copy columns from the table new_rows into a dataset's table. Takes: table, changes (assignments
-- from `n`), and the lowest and highest shard ids, low and high, which let the scan skip the rest.

UPDATE {table} r
SET {changes}
FROM new_rows n
WHERE r.sample_id = n.sample_id AND r.shard_id BETWEEN {low} AND {high};
