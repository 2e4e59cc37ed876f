-- The chosen rows, each with its number of copies. Rows above a domain's edge are in, and rows on
-- it are taken best first, up to and including the one that crosses the budget.
-- Takes: edges, same_keys, size and extras.

CREATE TEMP TABLE _cuts AS
SELECT b.*, e.low, e.high, e.low_tie, e.high_tie, e.left_over,
       CASE WHEN b.passes > 0 THEN '-inf'::DOUBLE ELSE e.low END AS floor
FROM _budgets b
LEFT JOIN {edges} e USING (id)
WHERE b.passes > 0 OR e.id IS NOT NULL;
SET VARIABLE _floor = (SELECT min(floor) FROM _cuts);

-- `side` is 1 above the edge, 0 on it and -1 below.
CREATE TEMP TABLE _candidates AS
SELECT r.sample_id, r.tokens, d.id::INTEGER AS id, r.score, r.draw_key{extras},
       CASE WHEN r.score > d.high THEN 1
            WHEN d.low IS NULL OR r.score < d.low THEN -1
            WHEN d.low < d.high THEN 0
            WHEN _tie(r.draw_key) < d.low_tie THEN 1
            WHEN _tie(r.draw_key) > d.high_tie THEN -1
            ELSE 0
       END::TINYINT AS side,
       d.passes::INTEGER AS passes
FROM _ranked r
JOIN _cuts d ON {same_keys} AND r.score >= d.floor
WHERE r.size IS NOT NULL AND r.score >= getvariable('_floor');

CREATE TEMP TABLE _edge AS
SELECT r.* REPLACE (
    (sum({size}) OVER (
        PARTITION BY id
        ORDER BY r.score DESC, _tie(r.draw_key), r.draw_key
        ROWS UNBOUNDED PRECEDING
    ) - {size} < d.left_over)::TINYINT AS side
)
FROM _candidates r
JOIN _cuts d USING (id)
WHERE r.side = 0;

CREATE TEMP VIEW _picked AS
FROM (
    SELECT *, passes + (side > 0)::INTEGER AS copies FROM _candidates WHERE side != 0
    UNION ALL
    SELECT *, passes + side AS copies FROM _edge
)
WHERE copies > 0;
