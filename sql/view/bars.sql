-- The fullest bars of one chart of "@counts". Takes: key, bar (an expression of that) and most.

SELECT bar::VARCHAR, sum(rows)::BIGINT, sum(tokens)::BIGINT
FROM (SELECT {bar} AS bar, rows, tokens FROM "@counts" WHERE NOT {key}_is_out)
GROUP BY bar
ORDER BY 2 DESC, bar
LIMIT {most};
