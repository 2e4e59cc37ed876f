-- Each domain's edge: the band where its remainder runs out, and how much is left to take there.
-- Takes: budgets, same_keys and domain_keys.

CREATE TEMP TABLE _edges_0 AS
WITH running AS (
    SELECT d.id, {domain_keys}, r.rows, r.size, r.low, r.high,
           d.remainder - (sum(r.size) OVER (PARTITION BY d.id ORDER BY r.band DESC) - r.size) AS left_over
    FROM _bands r
    JOIN {budgets} d ON {same_keys}
    WHERE r.band > 1
)
SELECT * EXCLUDE (size), 0::BIGINT AS low_tie, 4294967295::BIGINT AS high_tie
FROM running
WHERE left_over > 0 AND left_over <= size;
