-- The view by_dataset.<name>: one dataset's samples, with the exact types of its columns.
-- Takes: view, table, name, the expressions source, domain and tokens, columns and shards.

CREATE OR REPLACE VIEW by_dataset.{view} AS
SELECT
    r.sample_id,
    {name} AS dataset,
    r.shard_id,
    s.shard,
    s.shard_index,
    r.sample_id & 4294967295 AS row_idx,
    s.first_row + (r.sample_id & 4294967295) AS dataset_row,
    {source} AS source,
    {domain} AS domain,
    {tokens} AS tokens,
    r.draw_key{columns}
FROM {table} r
LEFT JOIN ({shards}) s ON s.shard_id = r.shard_id;
