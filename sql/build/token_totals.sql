-- Recount the tokens of a dataset's shards. Takes: table, tokens (an expression over `r`), and
-- the lowest and highest shard ids to recount, low and high.

UPDATE _index.shards s
SET tokens = counted.tokens
FROM (
    SELECT shard_id, sum({tokens})::BIGINT AS tokens
    FROM {table} r
    WHERE shard_id BETWEEN {low} AND {high}
    GROUP BY shard_id
) counted
WHERE s.shard_id = counted.shard_id;
