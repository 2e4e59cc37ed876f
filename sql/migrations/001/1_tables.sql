-- Version 1 of the catalog: its fixed tables, and the public views over them.
--
-- The schema `_index` is private. Each dataset adds a table `_index.rows_<dataset_id>`, and the
-- view `by_dataset.<name>` over it. `samples` unites those views.

CREATE SCHEMA _index;
CREATE SCHEMA by_dataset;

-- One row. Ids only ever grow, so a sample_id is never reused.
CREATE TABLE _index.meta (
    version BIGINT NOT NULL,
    catalog_id VARCHAR NOT NULL,  -- keeps its annotation files apart from a former catalog's
    next_dataset_id BIGINT NOT NULL,
    next_shard_id BIGINT NOT NULL
);
INSERT INTO _index.meta VALUES (1, uuid(), 1, 1);

CREATE TABLE _index.datasets (
    dataset_id BIGINT NOT NULL,
    name VARCHAR NOT NULL,
    settings VARCHAR NOT NULL  -- JSON: the paths and options that a rebuild uses
);

-- The folders that file paths are relative to. A dataset's first root has the dataset's name.
CREATE TABLE _index.roots (
    dataset_id BIGINT NOT NULL,
    name VARCHAR NOT NULL,
    path VARCHAR NOT NULL,
    relative VARCHAR NOT NULL  -- from the catalog's folder, so that both can move together
);

-- The columns of a dataset's rows. Column n is `c<n>` in the dataset's table, where it holds the
-- values if they are indexed, and their lengths if they are payload.
CREATE TABLE _index.columns (
    dataset_id BIGINT NOT NULL,
    number BIGINT NOT NULL,
    name VARCHAR NOT NULL,      -- in rows
    sql_name VARCHAR NOT NULL,  -- in views
    part VARCHAR NOT NULL,      -- the sidecar or annotation that holds it; '' for the shard
    field VARCHAR NOT NULL,     -- in that file
    payload BOOLEAN,            -- NULL while only nulls and empty lists have been seen
    kind VARCHAR NOT NULL,      -- 'image', 'tensor' or ''
    type BLOB NOT NULL,         -- an Arrow schema of one field, which holds every value seen
    big BOOLEAN NOT NULL,       -- some integer is past 2^53, so DOUBLE would lose it
    bytes BIGINT NOT NULL,      -- decoded size, to estimate cache space
    varies BOOLEAN NOT NULL     -- its type differs from shard to shard
);

CREATE TABLE _index.shards (
    shard_id BIGINT NOT NULL,
    dataset_id BIGINT NOT NULL,
    shard VARCHAR NOT NULL,
    shard_index BIGINT NOT NULL,
    first_row BIGINT NOT NULL,  -- its first dataset_row
    rows BIGINT NOT NULL,
    tokens BIGINT
);

-- A shard's own file (part ''), and each of its sidecars and annotations.
CREATE TABLE _index.files (
    shard_id BIGINT NOT NULL,
    part VARCHAR NOT NULL,
    root VARCHAR NOT NULL,
    path VARCHAR NOT NULL,
    format VARCHAR NOT NULL,
    size BIGINT NOT NULL,
    mtime_ns BIGINT NOT NULL,
    hash VARCHAR NOT NULL,      -- '' if the file was never opened
    cached BOOLEAN NOT NULL,    -- read through the cache, not in place
    cache_bytes BIGINT NOT NULL,
    pieces BIGINT[] NOT NULL,   -- the first row of each part that is cached on its own
    extra VARCHAR NOT NULL,     -- JSON: the format's own notes
    recipe VARCHAR NOT NULL     -- how it was indexed or computed; a new recipe redoes it
);

CREATE TABLE _index.bad_shards (
    dataset_id BIGINT NOT NULL,
    shard VARCHAR NOT NULL,
    path VARCHAR NOT NULL,
    error VARCHAR NOT NULL
);

CREATE VIEW shards AS
SELECT d.name AS dataset, s.shard_id, s.shard, s.shard_index, s.rows, s.tokens,
       f.format, f.size AS bytes, f.root, r.path || '/' || f.path AS path
FROM _index.shards s
JOIN _index.datasets d USING (dataset_id)
JOIN _index.files f ON f.shard_id = s.shard_id AND f.part = ''
JOIN _index.roots r ON r.name = f.root
ORDER BY dataset, shard_index;

CREATE VIEW datasets AS
SELECT d.name AS dataset, d.name, count(s.shard_id) AS shards,
       coalesce(sum(s.rows), 0)::BIGINT AS rows, sum(s.tokens)::BIGINT AS tokens,
       coalesce(sum(f.size), 0)::BIGINT AS bytes, r.path AS root
FROM _index.datasets d
JOIN _index.roots r ON r.name = d.name
LEFT JOIN _index.shards s ON s.dataset_id = d.dataset_id
LEFT JOIN _index.files f ON f.shard_id = s.shard_id AND f.part = ''
GROUP BY d.name, r.path
ORDER BY dataset;

-- The shards that the last build of each dataset could not index, and why.
CREATE VIEW bad_shards AS
SELECT d.name AS dataset, b.shard, b.path, b.error
FROM _index.bad_shards b
JOIN _index.datasets d USING (dataset_id)
ORDER BY dataset, shard;
