-- What each domain has, is meant to give, and will give.
-- Takes: keys and three other spellings of them, shares (a query of the keys and `share`), total,
-- and the expressions wanted and budget.

CREATE TEMP MACRO _round_half_even(x) AS
    (CASE WHEN x - floor(x) = 0.5 THEN 2 * round(x / 2) ELSE round(x) END)::BIGINT;

CREATE TEMP TABLE _supply AS
SELECT {keys},
       coalesce(sum(rows) FILTER (band > 1), 0)::BIGINT AS rows,
       coalesce(sum(size) FILTER (band > 1), 0)::BIGINT AS available
FROM _bands
GROUP BY ALL;

CREATE TEMP TABLE _budgets AS
WITH domains AS (
    SELECT row_number() OVER (ORDER BY {either_keys}) AS id, {named_keys},
           coalesce(r.rows, 0) AS rows, coalesce(r.available, 0) AS available, d.share
    FROM _supply r
    FULL JOIN ({shares}) d ON {same_keys}
),
demands AS (
    SELECT *, coalesce({wanted}, 0) AS wanted FROM domains
),
-- Redistribution. Take the domains in the order in which they would run dry. If all before one
-- give everything they have, the others must supply `level` times their share. The level rises
-- for as long as domains run dry, and falls from there, so its highest value is the answer.
levels AS (
    SELECT ({total} - coalesce(sum(available) OVER earlier, 0)) / sum(share) OVER rest AS level
    FROM demands
    WHERE share > 0
    WINDOW earlier AS (ORDER BY available / share, id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING),
           rest AS (ORDER BY available / share, id ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING)
),
budgets AS (
    SELECT *, coalesce({budget}, 0) AS budget
    FROM demands, (SELECT max(level) AS level FROM levels), (SELECT bool_or(wanted > available) AS any_short FROM demands)
)
SELECT * EXCLUDE (level, any_short),
       coalesce(budget // nullif(available, 0), 0) AS passes,   -- times that every row is taken
       coalesce(budget % nullif(available, 0), 0) AS remainder  -- to fill with the best rows
FROM budgets;
