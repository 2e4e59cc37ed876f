-- With --after: share each domain's budget among its rows by how often earlier runs saw them, so
-- that the least seen are taken first. Takes: keys, domain_keys, same_keys and repeats.

CREATE TEMP TABLE _budgets_by_seen AS
WITH supply AS (
    SELECT d.id AS domain_id, {domain_keys}, r.seen, d.budget, sum(r.size) AS available
    FROM _bands r
    JOIN _budgets d ON {same_keys}
    WHERE r.band > 1
    GROUP BY ALL
),
-- Where rows may repeat, the budget first brings all those below some level up to it. Were only
-- the rows up to this `seen` below it, it would be `level`; the lowest such level is the answer.
levels AS (
    SELECT *, (budget + sum(available * seen) OVER less) // nullif(sum(available) OVER less, 0) AS level
    FROM supply
    WINDOW less AS (PARTITION BY domain_id ORDER BY seen)
),
whole AS (
    SELECT *, if({repeats}, greatest(min(level) OVER (PARTITION BY domain_id) - seen, 0), 0) AS passes
    FROM levels
),
rest AS (
    SELECT *, budget - sum(passes * available) OVER (PARTITION BY domain_id)
              - (sum(available) OVER (PARTITION BY domain_id ORDER BY seen) - available) AS left_over
    FROM whole
)
SELECT row_number() OVER (ORDER BY domain_id, seen) AS id, domain_id, {keys}, seen,
       (passes + (left_over > 0 AND left_over >= available)::INTEGER)::BIGINT AS passes,
       if(left_over BETWEEN 1 AND available - 1, left_over, 0)::BIGINT AS remainder
FROM rest;
