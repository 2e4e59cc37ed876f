-- Record the new path and time of files whose content is as it was.
-- Takes: the table new_files, with shard_id, part, root, path and mtime_ns.

UPDATE _index.files f
SET root = n.root, path = n.path, mtime_ns = n.mtime_ns
FROM new_files n
WHERE f.shard_id = n.shard_id AND f.part = n.part;
