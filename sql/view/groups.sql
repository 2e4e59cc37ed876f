-- A page of groups, the largest first, each with its totals and its first rows.
-- Takes: rows (FROM and WHERE), the expressions group, tokens and row, key (the arguments of
-- create_sort_key), each (the rows to give of a group), limit and offset.

WITH "@chosen" AS NOT MATERIALIZED (
    SELECT {group} AS "@group", {tokens} AS "@tokens", {row} AS "@row", create_sort_key({key}) AS "@key"
    {rows}
),
"@page" AS MATERIALIZED (
    SELECT "@group", count(*) AS rows, sum("@tokens")::BIGINT AS tokens
    FROM "@chosen"
    GROUP BY ALL
    ORDER BY rows DESC, "@group"
    LIMIT {limit} OFFSET {offset}
)
SELECT p."@group"::VARCHAR, p.rows, p.tokens, min_by(c."@row", c."@key", {each})
FROM "@page" p
JOIN "@chosen" c ON c."@group" IS NOT DISTINCT FROM p."@group"
GROUP BY p."@group", p.rows, p.tokens
ORDER BY p.rows DESC, p."@group";
