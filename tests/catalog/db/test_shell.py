"""The stock DuckDB shell works on a catalog, with none of our Python."""

import json

import pytest

from tests.support import CHECKOUT, column, run_duckdb, run_process

RECIPES = sorted((CHECKOUT / "sql" / "recipes").glob("*.sql"))


def test_views_and_macros_give_what_python_gets(cat, numbers):
    sql = """
        SELECT n, uniform(draw_key, 1) AS u, gumbel(draw_key, 1) AS g, bucket(n, 5) AS b,
               (SELECT rows FROM datasets) AS rows, (SELECT count(*) FROM shards) AS shards,
               (SELECT max(n) FROM by_dataset.data) AS most
        FROM samples ORDER BY n;
    """
    expected = [pytest.approx(row, rel=1e-12) for row in cat.query(sql).to_pylist()]
    assert json.loads(run_duckdb(cat, sql).ok()) == expected


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.name)
def test_recipe_runs(cat, recipe, numbers):
    outcome = run_duckdb(cat, recipe.read_text())
    assert "[{" in outcome.ok()
    assert outcome.stderr == ""


def test_file_is_stored_so_that_older_shells_open_it(cat, numbers):
    sql = "SELECT tags['storage_version'] FROM duckdb_databases() WHERE path IS NOT NULL"
    assert column(cat, sql) == ["v1.4.0+"]


def test_catalog_shell_reads_stdin_and_may_write(cat, numbers):
    sql = "CREATE TABLE notes AS SELECT n FROM samples WHERE n > 9;\nSELECT sum(n) FROM notes;\n"
    assert run_process("shell", "--", "-csv", "-noheader", stdin=sql).ok().split() == ["21"]
    assert column(cat, "FROM notes ORDER BY n") == [10, 11]


def test_read_only_shell_fails_to_write(cat, numbers):
    assert cat.shell("-c", "CREATE TABLE notes (n INT)", read_only=True) != 0
    assert column(cat, "FROM duckdb_tables() WHERE table_name = 'notes'") == []
