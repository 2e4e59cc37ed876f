-- The scalar macros that are stored in the catalog, with a row for each overload. Takes nothing.

SELECT schema_name, lower(function_name), parameters, parameter_types, macro_definition
FROM duckdb_functions()
WHERE function_type = 'macro' AND NOT internal AND database_name != 'temp'
ORDER BY ALL
