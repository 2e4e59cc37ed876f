-- The view `samples`: every dataset's rows, beside the facts of their shards.
-- Takes: rows (a union of the datasets' tables), columns (the data's own), shards and comment.

CREATE OR REPLACE VIEW samples AS
SELECT
    r.sample_id,
    r.dataset,
    r.shard_id,
    s.shard,
    s.shard_index,
    r.sample_id & 4294967295 AS row_idx,
    s.first_row + (r.sample_id & 4294967295) AS dataset_row,
    r.source,
    r.domain,
    r.tokens,
    r.draw_key{columns}
FROM ({rows}) r
-- A union of the by_dataset views would have DuckDB plan this join once for each dataset.
LEFT JOIN ({shards}) s ON s.shard_id = r.shard_id;

COMMENT ON VIEW samples IS {comment};
