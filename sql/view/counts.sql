-- Rows and tokens for the bars of several charts, from one scan. Counting two charts together
-- halves the look-ups for each row.
-- Takes: rows (FROM and WHERE), tokens, values (a named expression for each chart), sets (pairs of
-- those names), and keys (each name, and as `<name>_is_out` whether a set lacks it).

CREATE OR REPLACE TEMP TABLE "@counts" AS
SELECT count(*) AS rows, sum(tokens)::BIGINT AS tokens{keys}
FROM (SELECT {tokens} AS tokens{values} {rows})
GROUP BY GROUPING SETS ({sets});
