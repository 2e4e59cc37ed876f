-- The tokenizers by which `annotate --tokenize` and `--chat` made these datasets' input_ids.
SELECT DISTINCT regexp_extract(recipe, ' by (.*?)( with bos)?( with eos)?#[0-9a-f]*$', 1)
FROM _index.files
JOIN _index.shards USING (shard_id)
WHERE dataset_id IN ({ids}) AND part = 'input_ids' AND regexp_matches(recipe, '^(ids|chat) of ')
ORDER BY 1
