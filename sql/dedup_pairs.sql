-- The rows that agree in one band, each paired with the first of them. So a page that comes
-- 100,000 times makes 99,999 pairs. It reads the table _band.

SELECT r.node, b.first
FROM _band r
JOIN (SELECT key, min(node) AS first FROM _band GROUP BY key HAVING count(*) > 1) b USING (key)
WHERE r.node != b.first
