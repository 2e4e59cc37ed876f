-- Rows in each of some equal bins. The outer bins also take what lies beyond them.
-- Takes: table, value (a DOUBLE expression), low, width and bins.

SELECT least(greatest(floor((value - {low}) / {width}), 0), {bins} - 1)::UTINYINT AS bin, count(*)
FROM (SELECT {value} AS value FROM {table})
WHERE isfinite(value)
GROUP BY bin;
