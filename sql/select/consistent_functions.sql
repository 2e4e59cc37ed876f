-- The signatures of some built-in functions, and whether each one's value depends on its arguments
-- alone. Takes: $names.

SELECT function_name, parameter_types, coalesce(stability = 'CONSISTENT', false)
FROM duckdb_functions()
WHERE function_type = 'scalar' AND function_name IN $names;
