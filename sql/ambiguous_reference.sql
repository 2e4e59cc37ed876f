-- The first key that refers to several rows, and how many. Takes: items (made by references.sql).

SELECT min(key::VARCHAR) AS example, count(*) AS matches
FROM {items}
GROUP BY owner, place
HAVING matches > 1
ORDER BY example
LIMIT 1;
