-- Skewed, whole-number or constant scores can leave many rows on an edge. Cut those edges into
-- finer bands: by `tie` where all scores are equal, by magnitude where they span many, else evenly.
-- If the edges are small already, no row is read.
-- Takes: before, after, same_keys, domain_keys and most (rows that are quick to sort).

CREATE TEMP TABLE {after}_wide AS
FROM {before}
WHERE rows > 64 AND (SELECT sum(rows) FROM {before}) > {most};

CREATE TEMP TABLE {after} AS
WITH finer AS (
    SELECT d.id,
           floor(128 * CASE
               WHEN d.low = d.high THEN (d.high_tie - _tie(r.draw_key)) / (d.high_tie - d.low_tie + 1)
               WHEN isinf(r.score) THEN 2 * sign(r.score)
               WHEN isinf(d.high - d.low) THEN sign(r.score) * ln(abs(r.score) + 1) / 1000
               WHEN d.low >= 0 AND d.high > 16 * d.low
                   THEN ln(r.score + 1e-300) / (ln(d.high + 1e-300) - ln(d.low + 1e-300) + 1)
               WHEN d.high <= 0 AND d.low < 16 * d.high
                   THEN -ln(1e-300 - r.score) / (ln(1e-300 - d.low) - ln(1e-300 - d.high) + 1)
               ELSE (r.score - d.low) / (d.high - d.low)
           END)::INTEGER AS band,
           count(*) AS rows, sum(r.size)::BIGINT AS size, min(r.score) AS low, max(r.score) AS high,
           min(_tie(r.draw_key)) AS low_tie, max(_tie(r.draw_key)) AS high_tie
    FROM _ranked r
    JOIN {after}_wide d ON {same_keys}
    WHERE r.size IS NOT NULL
      AND CASE WHEN r.score BETWEEN d.low AND d.high THEN _tie(r.draw_key) BETWEEN d.low_tie AND d.high_tie END
    GROUP BY ALL
),
running AS (
    SELECT d.id, {domain_keys}, f.rows, f.size, f.low, f.high,
           d.left_over - (sum(f.size) OVER (PARTITION BY d.id ORDER BY f.band DESC) - f.size) AS left_over,
           CASE WHEN d.low = d.high THEN f.low_tie ELSE d.low_tie END AS low_tie,
           CASE WHEN d.low = d.high THEN f.high_tie ELSE d.high_tie END AS high_tie
    FROM finer f
    JOIN {before} d USING (id)
)
SELECT * EXCLUDE (size) FROM running WHERE left_over > 0 AND left_over <= size
UNION ALL
FROM {before} WHERE id NOT IN (SELECT id FROM {after}_wide);
