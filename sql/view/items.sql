-- The items that most rows have in a column of lists. Takes: rows (FROM and WHERE), column, most.

SELECT item::VARCHAR, count(*) AS rows, NULL
FROM (SELECT unnest(list_distinct({column})) AS item {rows})
GROUP BY item
ORDER BY rows DESC, item
LIMIT {most};
