-- The amount of each value of a column in each of some equal stretches of a manifest.
-- Takes: table, rows, stretches, column and amount. $values lists the values to tell apart; they
-- are numbered from 1, and all others are 0.

WITH counted AS (
    SELECT "@position" * {stretches} // {rows} AS stretch, {column} AS value, {amount} AS amount
    FROM {table}
    GROUP BY 1, 2
)
SELECT stretch, coalesce(list_position($values::VARCHAR[], value::VARCHAR), 0),
       coalesce(sum(amount), 0)::DOUBLE
FROM counted
GROUP BY 1, 2;
