-- Version 2 of the catalog: rows that are left out, and columns that come from paths.

UPDATE _index.meta SET version = 2;

-- The rows that --skip-bad-rows left out. They count in `_index.shards.rows`, so that the others
-- keep their numbers, but their dataset's table does not have them.
CREATE TABLE _index.bad_rows (
    shard_id BIGINT NOT NULL,
    row_idx BIGINT NOT NULL,
    error VARCHAR NOT NULL
);

-- What a shard's path says of all its rows, such as `split`. A dataset's settings have the types.
CREATE TABLE _index.inferred (
    shard_id BIGINT NOT NULL,
    name VARCHAR NOT NULL,
    value VARCHAR NOT NULL
);

-- A user's own table or view may have the name.
CREATE VIEW IF NOT EXISTS bad_rows AS
SELECT d.name AS dataset, s.shard, b.row_idx, b.error
FROM _index.bad_rows b
JOIN _index.shards s USING (shard_id)
JOIN _index.datasets d USING (dataset_id)
ORDER BY dataset, s.shard_index, row_idx;

CREATE VIEW _index.good_shards AS
SELECT s.* REPLACE (s.rows - coalesce(b.rows, 0) AS rows)
FROM _index.shards s
LEFT JOIN (SELECT shard_id, count(*) AS rows FROM _index.bad_rows GROUP BY 1) b USING (shard_id);

CREATE OR REPLACE VIEW shards AS
SELECT d.name AS dataset, s.shard_id, s.shard, s.shard_index, s.rows, s.tokens,
       f.format, f.size AS bytes, f.root, r.path || '/' || f.path AS path
FROM _index.good_shards s
JOIN _index.datasets d USING (dataset_id)
JOIN _index.files f ON f.shard_id = s.shard_id AND f.part = ''
JOIN _index.roots r ON r.name = f.root
ORDER BY dataset, shard_index;

CREATE OR REPLACE VIEW datasets AS
SELECT d.name AS dataset, d.name, count(s.shard_id) AS shards,
       coalesce(sum(s.rows), 0)::BIGINT AS rows, sum(s.tokens)::BIGINT AS tokens,
       coalesce(sum(f.size), 0)::BIGINT AS bytes, r.path AS root
FROM _index.datasets d
JOIN _index.roots r ON r.name = d.name
LEFT JOIN _index.good_shards s ON s.dataset_id = d.dataset_id
LEFT JOIN _index.files f ON f.shard_id = s.shard_id AND f.part = ''
GROUP BY d.name, r.path
ORDER BY dataset;
