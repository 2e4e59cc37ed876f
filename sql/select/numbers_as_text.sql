-- Of the text scores in _matches that are not missing: how many there are, how many look like
-- numbers, and one such that a cast would not read.

SELECT count(*), count(*) FILTER (is_number), min(score) FILTER (is_number AND is_unread)
FROM (
    SELECT score, TRY_CAST(score AS DOUBLE) IS NULL AS is_unread,
           NOT is_unread OR regexp_full_match(score, '[-+−($€£ ]*\d[\d.,''\pZ]*[-%)$€ ]*') AS is_number
    FROM _matches
    WHERE lower(trim(score)) NOT IN ('', '-', '?', 'na', 'n/a', '#n/a', 'nan', 'null', 'none')
);
