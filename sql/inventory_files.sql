-- Every file as manifests list it. A shard's `extra` gains what its path says of its rows.
-- Takes nothing.

SELECT f.* EXCLUDE (recipe) REPLACE (
    CASE WHEN i.said IS NULL THEN f.extra
         ELSE '{{"inferred": ' || i.said || if(f.extra = '{{}}', '', ', ') || f.extra[2:]
    END AS extra
)
FROM _index.files f
LEFT JOIN (
    SELECT shard_id, to_json(map(list(name ORDER BY name), list(value ORDER BY name))) AS said
    FROM _index.inferred
    GROUP BY shard_id
) i ON i.shard_id = f.shard_id AND f.part = ''
ORDER BY f.shard_id, f.part;
