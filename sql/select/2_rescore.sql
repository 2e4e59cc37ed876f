-- A new score from a statistic of each domain's scores.
-- Takes: name, input, keys, same_keys, statistic (an aggregate), score (an expression of the old
-- score and `stat`), and quantile_test, which says whether a row stays.

CREATE TEMP TABLE {name}_stats AS
SELECT {keys}, {statistic} AS stat
FROM {input}
WHERE size IS NOT NULL AND score IS NOT NULL
GROUP BY ALL;

CREATE TEMP VIEW {name} AS
SELECT r.* REPLACE (nullif({score}, 'NaN'::DOUBLE) AS score)
FROM {input} r
LEFT JOIN {name}_stats d ON {same_keys}
WHERE {quantile_test};
