-- The rows to choose from. A row's `size` is what it adds to a budget: its tokens, or 1.
-- Takes: storage, source, where, keys (the --per columns as k0, k1, ...), size, score and extras.

CREATE TEMP {storage} _pool AS
SELECT sample_id, draw_key, tokens, {keys}, {size} AS size,
       nullif(({score})::DOUBLE, 'NaN'::DOUBLE) AS score{extras}
FROM {source}
WHERE {where};
