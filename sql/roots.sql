-- Every root, with the name of its dataset and its place when it was recorded. Takes nothing.

SELECT r.name, d.name, path, relative
FROM _index.roots r
JOIN _index.datasets d USING (dataset_id)
ORDER BY r.name;
