-- With --after: the rows and tokens that the earlier runs had left of each domain, and whether the
-- selection has both such rows and repeats. Takes: same_keys.

SELECT coalesce(u.rows, 0), u.tokens, coalesce(p.has_both, false)
FROM _budgets
LEFT JOIN (
    SELECT d.id, count(*) FILTER (r.seen = 0) AS rows, sum(if(r.seen = 0, 1, 0) * r.tokens)::BIGINT AS tokens
    FROM _ranked r
    JOIN _budgets d ON {same_keys}
    WHERE r.size IS NOT NULL AND r.score IS NOT NULL
    GROUP BY d.id
) u USING (id)
LEFT JOIN (
    SELECT b.domain_id AS id, min(b.seen) = 0 AND max(b.seen + p.copies) > 1 AS has_both
    FROM _picked p
    JOIN _budgets_by_seen b USING (id)
    GROUP BY b.domain_id
) p USING (id)
ORDER BY id;
