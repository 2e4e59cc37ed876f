-- Interleave components. Each one is laid along a clock, at a speed that its weight sets, and the
-- rows are sorted by their time. With whole weights by rows, each tick holds exactly w of each.
--
-- Takes: shares, inputs, columns, names, and an expression for a row's size. `inputs` has the
-- manifests' columns, "@input" (its number), "@place" (the row's position there), and the size of
-- the rows before it in a whole pass ("@start") and in the partial one ("@partial_start"). That is
-- a seeded uniform draw, made in catalog/select/passes.py, and the rows it leaves out have -1.

-- For each input: weight; total, its size; passes, how often all of it is taken before the partial
-- pass; and phase, its offset on the clock.
CREATE TEMP TABLE _shares AS
FROM (VALUES {shares}) t(input, name, weight, total, passes, phase);

-- Every pass keeps the order of its manifest. The inputs are named once, since DuckDB would store
-- them to read them twice.
WITH passes AS (
    SELECT input, unnest(range(passes + 1)) AS pass FROM _shares
),
taken AS (
    SELECT r.*, p.pass AS "@pass", s.name::ENUM({names}) AS "@component",
           if(p.pass < s.passes, r."@start", r."@partial_start") AS "@before",
           (p.pass * s.total + "@before" + s.phase * r."@size") / s.weight AS "@time"
    FROM (SELECT *, {size} AS "@size" FROM ({inputs})) r
    JOIN _shares s ON s.input = r."@input"
    JOIN passes p ON p.input = r."@input"
)
SELECT {columns}, r."@component" AS component, r."@pass"
FROM taken r
WHERE r."@before" >= 0
ORDER BY r."@time", r."@input", r."@pass", r."@place"
