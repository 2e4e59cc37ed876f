-- The rows that agree in one band, each paired with the first of them. So a page that comes
-- 100,000 times makes 99,999 pairs. Takes: band, a column of _bands.

SELECT r.node, b.first
FROM _bands r
JOIN (
    SELECT {band} AS key, min(node) AS first FROM _bands GROUP BY key HAVING count(*) > 1
) b ON r.{band} = b.key
WHERE r.node != b.first
