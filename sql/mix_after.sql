-- Interleave components as mix.sql does, with the rows that earlier runs saw least coming first.
--
-- Takes: shares, inputs, takings, columns, names, rounds, and an expression for a row's size.
-- `takings` lists the rows to take, as catalog/select/passes.py chose them: "@input", "@place",
-- "@pass" (how often the row has come before) and "@before" (the size of the rows taken earlier).

CREATE TEMP TABLE _shares AS
FROM (VALUES {shares}) t(input, name, weight, total, passes, phase);

WITH taken AS (
    SELECT r.*, t."@pass", t."@before", s.name::ENUM({names}) AS "@component",
           (t."@before" + s.phase * r."@size") / s.weight AS "@time"
    FROM (SELECT *, {size} AS "@size" FROM ({inputs})) r
    JOIN ({takings}) t USING ("@input", "@place")
    JOIN _shares s ON s.input = r."@input"
)
-- A round ends at each time when a component has given its last unseen row.
SELECT {columns}, r."@component" AS component, r."@pass", ({rounds})::UINTEGER AS "@round"
FROM taken r
ORDER BY r."@time", r."@input", r."@pass", r."@place"
