-- Give an empty table all its columns at once. Takes: table, and columns as `NULL::type AS name`.

CREATE OR REPLACE TABLE {table} AS SELECT *, {columns} FROM {table};
