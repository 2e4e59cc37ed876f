-- The tables that every write adds if they are missing. Earlier releases ignore them, so they need
-- no version of their own. It ends with the datasets whose tables may lack the column `file_key`.
-- Takes nothing.

-- What the `sample_key`s of a shard start with. A row outlives its shard, so that the keys of an
-- earlier version are known as such.
CREATE TABLE IF NOT EXISTS _index.shard_keys (
    shard_id BIGINT NOT NULL,
    dataset VARCHAR NOT NULL,
    shard VARCHAR NOT NULL,
    key VARCHAR,                 -- NULL for a folder of loose files, whose rows have a `file_key`
    whole_hash VARCHAR NOT NULL  -- of every byte, or '' if the build has no such hash
);

-- The history of `annotate --split`. It goes by names, since a dataset may get a new id.
CREATE TABLE IF NOT EXISTS _index.sides (
    dataset VARCHAR NOT NULL,
    part VARCHAR NOT NULL,
    sample_id BIGINT,       -- NULL once the row is gone
    mark UBIGINT NOT NULL,  -- by which it is recognised if it comes back
    side VARCHAR NOT NULL
);

-- The rows that have been read for a split, and have no side yet.
CREATE TABLE IF NOT EXISTS _index.marks (
    dataset VARCHAR NOT NULL,
    part VARCHAR NOT NULL,
    sample_id BIGINT NOT NULL,
    mark UBIGINT NOT NULL
);

-- A round is one time that sides were given out. It has a row for each dataset that took part.
CREATE TABLE IF NOT EXISTS _index.rounds (
    dataset VARCHAR NOT NULL,
    part VARCHAR NOT NULL,
    round BIGINT NOT NULL,
    rule VARCHAR NOT NULL,  -- the shares, and the column that makes the groups
    state VARCHAR NOT NULL  -- a digest of the shards and their groups
);

-- The first round at which the catalog had a shard of this name.
CREATE TABLE IF NOT EXISTS _index.arrivals (
    dataset VARCHAR NOT NULL,
    shard VARCHAR NOT NULL,
    round BIGINT NOT NULL
);

-- What users have marked in `catalog view`. Keys outlast rebuilds.
CREATE TABLE IF NOT EXISTS _index.tags (sample_key VARCHAR NOT NULL, tag VARCHAR NOT NULL);
CREATE VIEW IF NOT EXISTS sample_tags AS SELECT sample_key, tag FROM _index.tags;

SELECT dataset_id FROM _index.datasets
EXCEPT
SELECT dataset_id FROM _index.shards JOIN _index.shard_keys USING (shard_id);
