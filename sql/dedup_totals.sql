-- A dataset's rows and tokens, and those of the rows that are not the first of their group.
-- Takes: view and group.

SELECT count(*), sum(tokens)::BIGINT, count(*) FILTER ({group} != draw_key),
       sum(tokens * ({group} != draw_key)::INTEGER)::BIGINT
FROM by_dataset.{view}
