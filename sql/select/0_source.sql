-- The samples of a --from query or manifest, once each, with the columns of `samples` that it lacks.
-- Takes: query and others.

CREATE TEMP TABLE _source AS
SELECT q.*{others}
FROM (SELECT DISTINCT ON (sample_id) * FROM ({query}) ORDER BY ALL) q
JOIN samples s ON s.sample_id = q.sample_id;
