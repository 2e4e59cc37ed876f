-- The table _some: about one row in every `step`, to profile the columns by.
-- Takes: table, columns, key (an integer expression) and step.

CREATE OR REPLACE TEMP TABLE _some AS
SELECT {columns} FROM {table} WHERE {key} % {step} = 0;
