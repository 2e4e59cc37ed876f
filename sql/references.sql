-- Resolve one reference column of the chosen rows: an item for each key, in its list's order.
-- Takes: items (the table to make), chosen, keys (the column as a list), targets (a query of `key`
-- and `sample_id`), match (a condition on i.key and t.key) and locators.

CREATE OR REPLACE TEMP TABLE {items} AS
SELECT i.owner, i.place, i.key, t.sample_id,
       coalesce(l.byte_offset, 0) AS byte_offset, coalesce(l.byte_length, 0) AS byte_length
FROM (
    SELECT rowid AS owner, unnest({keys}) AS key, generate_subscripts({keys}, 1) AS place
    FROM {chosen}
) i
LEFT JOIN ({targets}) t ON {match}
LEFT JOIN ({locators}) l ON l.sample_id = t.sample_id;
