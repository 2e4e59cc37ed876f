-- The rows to choose from, with the score as a number. A row's `size` is what it adds to a budget:
-- its tokens, or 1. Takes: storage, score and size.

CREATE TEMP {storage} _pool AS
SELECT * REPLACE (nullif(({score})::DOUBLE, 'NaN'::DOUBLE) AS score), {size} AS size
FROM _matches;
