-- The rows that pass --where, with the values of --per and --by. No other step runs the user's
-- expressions, so as a table this fixes their values, even if they are random.
-- Takes: storage, source, where, values (sample_id, draw_key, tokens, --by, --per and the carried
-- columns) and names. The names are given outside, where the user's SQL cannot refer to them.

CREATE TEMP {storage} _matches AS
FROM (
    SELECT {values}
    FROM {source}
    WHERE {where}
) m({names});
