-- Sorting all rows is slow. So add up sizes by domain and band of score, to find the one band in
-- each domain where its budget runs out; only that band needs sorting. How the bands are drawn
-- affects the speed, never the rows chosen.
-- Takes: input, keys, score and seed.

-- A seeded draw below 2^32 from the high half of a draw_key, and Gumbel noise from the low half.
-- The key is random already, so one odd multiplier mixes it enough.
CREATE TEMP MACRO _scatter(half, label) AS
    ((half * (_index.coefficient({seed}, label) | 1::UBIGINT)) & 4294967295::UBIGINT)::BIGINT;
CREATE TEMP MACRO _tie(draw_key) AS _scatter(draw_key >> 32::UBIGINT, 'select.tie');
CREATE TEMP MACRO _noise(draw_key) AS
    -ln(ln(4294967296::DOUBLE / (_scatter(draw_key & 4294967295::UBIGINT, 'select.noise') + 0.5::DOUBLE)));

-- Rows rank by score, highest first, and then by _tie, lowest first.
CREATE TEMP VIEW _ranked AS SELECT * REPLACE ({score} AS score) FROM {input};

-- Bands span the scores that a glance at the first rows finds. If those crowd at one end, the
-- bands widen away from it.
CREATE TEMP TABLE _glance AS
SELECT q[1] AS low, q[5] AS high, q[3] - q[1] < (q[5] - q[1]) / 32 AS crowded_low,
       q[5] - q[3] < (q[5] - q[1]) / 32 AS crowded_high,
       greatest(q[2] - q[1], 1e-300) AS low_step, greatest(q[5] - q[4], 1e-300) AS high_step
FROM (
    SELECT coalesce(quantile_disc(score, [0.001, 0.05, 0.5, 0.95, 0.999]), [0, 0, 0, 0, 0]) AS q
    FROM (SELECT score FROM _ranked WHERE abs(score) < 1e300 LIMIT 50000)
);
SET VARIABLE _g = (SELECT _glance FROM _glance);
CREATE TEMP MACRO _spread(x) AS
    CASE WHEN getvariable('_g').crowded_low THEN ln(x - getvariable('_g').low + getvariable('_g').low_step)
         WHEN getvariable('_g').crowded_high THEN -ln(getvariable('_g').high - x + getvariable('_g').high_step)
         ELSE x
    END;
SET VARIABLE _start = _spread(getvariable('_g').low);
SET VARIABLE _scale = 60 / greatest(_spread(getvariable('_g').high) - getvariable('_start'), 1e-300);

-- With small whole-number keys, this lets DuckDB add up in an array instead of a hash table.
SET perfect_ht_threshold = 20;

-- Band 0 lacks a size and band 1 a score. The others hold the rows that can be chosen.
CREATE TEMP TABLE _bands AS
SELECT {keys},
       CASE WHEN size IS NULL THEN 0
            WHEN score IS NULL THEN 1
            WHEN score < getvariable('_g').low THEN 2
            WHEN score > getvariable('_g').high THEN 255
            ELSE ((_spread(score) - getvariable('_start')) * getvariable('_scale') + 3)::UTINYINT
       END::UTINYINT AS band,
       count(*) AS rows, sum(size)::BIGINT AS size, min(score) AS low, max(score) AS high
FROM _ranked
GROUP BY band, {keys};
