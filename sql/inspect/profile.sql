-- How many values a column has, and where the bulk of its numbers lies.
-- Takes: table, column, and number (the column as a DOUBLE, or NULL).

SELECT count(DISTINCT value), count(value),
       quantile_disc(number, [0.001, 0.5, 0.999]) FILTER (isfinite(number))
FROM (SELECT {column} AS value, {number} AS number FROM {table});
