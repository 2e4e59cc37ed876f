-- Wanted against delivered, for each domain of a finished selection. Takes: texts (of its keys),
-- picked and size.

SELECT [{texts}] AS domain, share IS NOT NULL AS listed, wanted, available,
       coalesce(p.delivered, 0) AS delivered, coalesce(p.copies, 0) AS rows,
       coalesce(p.distinct_rows, 0) AS distinct_rows, coalesce(p.most_copies, 0) AS most_copies
FROM _budgets
LEFT JOIN (
    SELECT id, sum({size} * copies)::BIGINT AS delivered, sum(copies)::BIGINT AS copies,
           count(*) AS distinct_rows, max(copies) AS most_copies
    FROM {picked}
    GROUP BY id
) p USING (id)
ORDER BY id;
