-- Record files that were scanned, in place of any earlier record of them.
-- Takes: the table new_files, with the columns of _index.files.

DELETE FROM _index.files f USING new_files n WHERE f.shard_id = n.shard_id AND f.part = n.part;
INSERT INTO _index.files BY NAME FROM new_files;
