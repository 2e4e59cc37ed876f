-- The fullest bars of one chart of "@counts". Takes: key and most.

SELECT {key}::VARCHAR AS value, sum(rows)::BIGINT AS rows, sum(tokens)::BIGINT
FROM "@counts"
WHERE NOT {key}_is_out
GROUP BY {key}
ORDER BY 2 DESC, {key}
LIMIT {most};
