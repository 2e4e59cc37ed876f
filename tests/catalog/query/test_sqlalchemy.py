"""A SQLAlchemy Core select goes wherever SQL text goes."""

import sqlalchemy as sa

from tests.support import column, fetch, rows_of, write_jsonl


def test_select_runs_as_a_query(cat, numbers):
    c = cat.samples.c
    select = sa.select(c.shard, sa.func.count()).where(c.n > 5).group_by(c.shard).order_by(c.shard)
    assert fetch(cat, select) == [("s1.arrow", 2), ("s2.arrow", 4)]


def test_select_with_a_macro_makes_the_manifest_that_its_text_makes(cat, numbers):
    select = (
        sa.select(cat.samples.c.sample_id, (cat.samples.c.n / 2).label("half"))
        .order_by(sa.func.uniform(cat.samples.c.draw_key, 7))
        .limit(5)
    )
    text = "SELECT sample_id, n / 2 AS half FROM samples ORDER BY uniform(draw_key, 7) LIMIT 5"
    assert rows_of(cat, select) == rows_of(cat, text)


def test_names_and_values_are_quoted(cat):
    values = ["it's", "100%", "back\\slash", ":name", "'; DROP TABLE x; --"]
    write_jsonl("data/a.jsonl", [{'the "%" label': value} for value in [*values, "other"]])
    cat.build("data")
    label, row = cat.samples.c['the "%" label'], cat.samples.c.row_idx

    assert column(cat, sa.select(label).where(label.in_(values)).order_by(row)) == values
    assert column(cat, sa.select(label).where(label.like("it%"))) == ["it's"]
