-- Repeatable samples and splits. Any of these queries also makes a manifest:
-- catalog query "SELECT sample_id FROM ..." -o train.manifest

-- About 1% of the rows. The same seed gives the same rows, even after more shards are added.
SELECT sample_id FROM samples WHERE uniform(draw_key, 0) < 0.01;

-- Exactly 100 random rows.
SELECT sample_id FROM samples ORDER BY uniform(draw_key, 0) LIMIT 100;

-- At most 10 random rows from each source.
SELECT sample_id FROM samples
QUALIFY row_number() OVER (PARTITION BY source ORDER BY uniform(draw_key, 0)) <= 10;

-- A 90/10 split that keeps each group on one side. Put a slide or user id in place of `shard`.
SELECT sample_id FROM samples WHERE bucket(shard, 10) > 0;
SELECT sample_id FROM samples WHERE bucket(shard, 10) = 0;
