-- Of DuckDB's own functions: the overloads of each scalar macro, and for one whose value does not
-- follow from one row, whether it is an aggregate. Takes nothing.

SELECT
    lower(function_name),
    list((schema_name, parameters, parameter_types, macro_definition)) FILTER (is_macro),
    CASE
        WHEN bool_or(function_type = 'aggregate') THEN true
        -- With one argument, age() reads the clock.
        WHEN function_name IN ('age', 'version', 'json_serialize_plan') THEN false
        -- Where only some overloads vary, they vary with the time zone, which is fixed.
        WHEN bool_and(stability != 'CONSISTENT') FILTER (NOT is_macro)
            AND function_name != 'make_timestamptz' THEN false
    END
FROM (SELECT *, function_type = 'macro' AS is_macro FROM duckdb_functions())
WHERE function_type IN ('scalar', 'aggregate', 'macro') AND internal
GROUP BY function_name
