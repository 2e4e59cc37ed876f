-- A manifest's rows in order, with some columns of their own and some of the catalog's.
-- Takes: storage, name, columns, manifest (an Arrow table with "@position") and join.

CREATE TEMP {storage} {name} AS
SELECT m."@position"{columns}
FROM {manifest} m {join};
