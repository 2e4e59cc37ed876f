-- Each tag with the number of keys that have it, the oldest first. Takes nothing.

SELECT tag, count(*) FROM _index.tags GROUP BY tag ORDER BY min(rowid);
