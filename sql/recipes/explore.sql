-- First looks at any catalog. Run with: duckdb -readonly catalog.duckdb < explore.sql

-- What is in it?
FROM datasets;
DESCRIBE samples;

-- Rows and tokens by source and domain, with each one's share of the rows.
SELECT source, domain, count(*) AS rows, sum(tokens) AS tokens,
       round(100 * count(*) / sum(count(*)) OVER (), 2) AS percent
FROM samples
GROUP BY source, domain
ORDER BY rows DESC, source, domain;

-- The smallest shards: a writer that died often leaves one.
SELECT dataset, shard, rows, bytes FROM shards ORDER BY rows, dataset, shard LIMIT 5;
