-- Interleave components. Each one is laid along a clock, at a speed that its weight sets, and the
-- rows are sorted by their time. With whole weights by rows, each tick holds exactly w of each.
--
-- Takes: shares, inputs, columns, names, and expressions for a row's size and the size of those
-- before it in a whole pass (before) and a partial one (partial_before). `inputs` has the
-- manifests' columns, "@input" (its number), "@place" (the row's position there) and "@draw" (a
-- seeded random number).

-- For each input: weight; total, its size; passes, how often all of it is taken; remainder, the
-- size of the partial pass after those; and phase, its offset on the clock.
CREATE TEMP TABLE _shares AS
FROM (VALUES {shares}) t(input, name, weight, total, passes, remainder, phase);

WITH sized AS (
    SELECT *, {size} AS "@size" FROM ({inputs})
),
-- A partial pass is a uniform draw, which includes the row that crosses its budget.
partial AS (
    SELECT r.*
    FROM sized r
    JOIN _shares s ON s.input = r."@input"
    WHERE s.remainder > 0
    QUALIFY sum("@size") OVER (PARTITION BY "@input" ORDER BY "@draw", "@place" ROWS UNBOUNDED PRECEDING)
            - "@size" < s.remainder
),
-- Every pass keeps the order of its manifest.
passes AS (
    SELECT r.*, p.pass AS "@pass"
    FROM (SELECT *, {before} AS "@before" FROM sized) r
    JOIN (SELECT input, unnest(range(passes)) AS pass FROM _shares) p ON p.input = r."@input"
    UNION ALL
    SELECT r.*, s.passes AS "@pass"
    FROM (SELECT *, {partial_before} AS "@before" FROM partial) r
    JOIN _shares s ON s.input = r."@input"
)
SELECT {columns}, s.name::ENUM({names}) AS component, r."@pass"
FROM passes r
JOIN _shares s ON s.input = r."@input"
ORDER BY (r."@pass" * s.total + r."@before" + s.phase * r."@size") / s.weight,
         r."@input", r."@pass", r."@place"
