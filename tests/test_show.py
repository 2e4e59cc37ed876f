"""`catalog show` and the help."""

import json

import pytest
from support import run, write_jsonl

from catalog.cli import commands


@pytest.fixture
def web(cat):
    write_jsonl("web/a.jsonl", [{"tokens": 1000, "text": "x" * 999}, {"tokens": 500, "text": "y"}])
    write_jsonl("web/b.jsonl", [{"tokens": 7, "text": "z"}])
    cat.build("web")


def test_show_describes_the_catalog(cat, web):
    facts = json.loads(run("show", "--json").ok())

    assert facts == cat.show()
    [dataset] = facts["datasets"]
    assert [dataset[key] for key in ("name", "shards", "rows", "tokens")] == ["web", 2, 3, 1507]
    assert [c["name"] for c in dataset["columns"] if c["payload"]] == ["text"]
    printed = run("show").ok()
    assert "1,507" in printed
    assert "text_length" in printed


def test_show_describes_a_manifest_without_the_catalog(cat, web):
    sql = "SELECT sample_id, tokens FROM samples WHERE tokens > 100"
    written = cat.manifest(sql, "m.manifest")
    cat.path.unlink()

    facts = json.loads(run("show", "m.manifest", "--json").ok())

    assert [facts[key] for key in ("rows", "tokens", "shards", "sql")] == [2, 1500, 1, sql]
    assert (facts["datasets"], facts["fingerprint"]) == ({"web": 2}, written.fingerprint)
    printed = run("show", "m.manifest").ok()
    assert "2 rows, 1,500 tokens from 1 shard" in printed
    assert sql in printed


@pytest.mark.parametrize("name", commands.commands)
def test_each_command_has_an_example_in_its_help(name):
    assert f"catalog {name}" in run(name, "--help").ok().partition("Example")[2]
