-- A number that changes with the catalog's shards, annotations or columns. Takes nothing.

SELECT hash(
    (SELECT bit_xor(hash(shard_id, part, path, hash, recipe)) FROM _index.files),
    (SELECT bit_xor(hash(name, settings)) FROM _index.datasets)
);
