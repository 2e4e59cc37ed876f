"""Edits to code and models compute an annotation again, and nothing else about their files does."""

import json
import os
import runpy
import shutil
import signal
import sys
from pathlib import Path

import pytest

from catalog import Catalog, ShardcatError
from tests.support import (
    CHECKOUT,
    column,
    releases,
    rows_of,
    run,
    run_python,
    snapshot,
    write_jsonl,
)

SCRUB = """
from scrub_rules import SIGN

def marked(text):
    return text + SIGN

def scrub(batch):
    return [marked(text) for text in batch["text"].to_pylist()]
"""
SCRIPT = """
import argparse

args = argparse.Namespace(lr=1, least=2)
LONG, step = ["row 10"], 0

def is_long(row):
    return row["text"] in LONG or row["n"] < args.least

def flag(batch):
    return list(map(is_long, batch.to_pylist()))
"""


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def last(cat, name="clean"):
    return column(cat, f"SELECT {name} FROM samples ORDER BY n")[-1]


def is_refused(cat, name="clean"):
    try:
        cat.manifest(f"SELECT sample_id FROM samples WHERE {name} IS NOT NULL", "m")
    except ShardcatError as error:
        assert "catalog annotate" in str(error)
        return True
    return False


@pytest.fixture
def scrubbed(cat, numbers):
    Path("code").mkdir()
    Path("code/scrub.py").write_text(SCRUB)
    Path("code/scrub_rules.py").write_text("SIGN = '!'")
    cat.annotate("data", function="code/scrub.py:scrub", as_="clean")


def test_edits_to_a_function_and_to_its_modules(cat, scrubbed):
    cat.annotate("data", function=lambda batch: batch["clean"], as_="copy")
    edit("code/scrub_rules.py", "!", "?")
    assert is_refused(cat) and is_refused(cat, "copy")
    before = snapshot(".")
    assert run("annotate", "data", "--dry-run").ok().splitlines() == [
        "data: clean: 12 rows in 3 of 3 shards (the module scrub_rules changed)",
        "data: copy: follows clean, in the rows where that changes",
    ]
    assert snapshot(".") == before
    with pytest.raises(ShardcatError, match="cannot repeat the annotation 'copy'"):
        cat.annotate("data")
    assert last(cat) == "row 11?" and not is_refused(cat)

    edit("code/scrub.py", "text + SIGN", "SIGN + text")
    cat.annotate("data", function="code/scrub.py:scrub", as_="clean")
    assert last(cat) == "?row 11"


def test_moves_and_unrelated_edits_compute_nothing(cat, scrubbed, monkeypatch):
    os.rename("code", "moved")
    assert cat.annotate("data").annotated == 0 and not is_refused(cat)
    extra = "\n# A remark.\nimport json\nLIMIT = 3\ndef other(batch): return json\n"
    Path("moved/scrub.py").write_text(f"{SCRUB}{extra}if __name__ == '__main__': other(1)")
    monkeypatch.chdir("moved")
    for function in "scrub.py:scrub", "scrub:scrub":
        assert cat.annotate("data", function=function, as_="clean").annotated == 0
    monkeypatch.chdir("..")
    edit("moved/scrub_rules.py", "!", "?")
    assert is_refused(cat)


def test_keep_results_accepts_one_edit(cat, scrubbed):
    edit("code/scrub_rules.py", "!", "?")
    assert cat.annotate("data", keep_results=True).annotated == 0
    assert cat.annotate("data").annotated == 0 and not is_refused(cat)
    assert last(cat) == "row 11!"
    edit("code/scrub_rules.py", "?", ".")
    assert (cat.annotate("data").annotated, last(cat)) == (3, "row 11.")


def test_a_function_in_a_script_counts_by_what_it_uses(cat, numbers):
    def done(old, new):
        edit("train.py", old, new)
        flag = runpy.run_path("train.py")["flag"]
        return cat.annotate("data", function=flag, as_="flag").annotated

    Path("train.py").write_text(SCRIPT)
    assert done("lr=1", "lr=1") == 3
    assert [done("lr=1", "lr=5"), done("], 0", '], 7\n\n\nprint("hello")')] == [0, 0]
    assert [done("least=2", "least=1"), done("row 10", "row 9"), done("<", "<=")] == [3, 3, 3]
    assert column(cat, "SELECT n FROM samples WHERE flag ORDER BY n") == [0, 1, 9]


def save_tokenizer(path, *words):
    vocabulary = {word: at for at, word in enumerate(["?", *words])}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"}
    parts = {"model": model, "pre_tokenizer": {"type": "Whitespace"}, "added_tokens": []}
    Path(path).write_text(json.dumps(parts))


def test_a_tokenizer_is_known_by_its_content(cat):
    pytest.importorskip("tokenizers")
    for name, words in ("news", "ab"), ("wiki", "ba"):
        cat.build(write_jsonl(f"{name}/0.jsonl", [{"text": "a b"}]).parent)
        save_tokenizer("words.json", *words)
        cat.annotate(name, tokenize="text", tokenizer="words.json")
    with pytest.raises(ShardcatError, match="two tokenizers"):
        cat.manifest("SELECT sample_id FROM samples", "m")
    assert is_refused(cat, "tokens")

    assert cat.annotate("news").annotated == 1
    assert [row["input_ids"] for row in rows_of(cat)] == [[2, 1]] * 2
    shutil.move("words.json", "other.json")
    assert cat.annotate("news", tokenize="text", tokenizer="other.json").annotated == 0


@pytest.mark.slow
def test_a_models_chat_template_counts(cat):
    pytest.importorskip("transformers")
    Path("model").mkdir()
    save_tokenizer("model/tokenizer.json", "a", "b", "end")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "end"}
    Path("model/tokenizer_config.json").write_text(json.dumps(settings))
    template = "{% for m in messages %}{{ m.content }} end {% endfor %}"
    Path("model/chat_template.jinja").write_text(template)
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    cat.build(write_jsonl("d/0.jsonl", [{"messages": chat}]).parent)
    cat.annotate("d", chat="messages", tokenizer="model")
    edit("model/chat_template.jinja", "{% for", "a {% for")

    assert is_refused(cat, "tokens")
    cat.annotate("d")
    assert rows_of(cat)[0]["input_ids"] == [1, 1, 3, 2, 3]


def test_what_the_last_release_stored_is_current_until_it_is_edited(tmp_path):
    releases.unpack(CHECKOUT / "tests/compat/41bc85c/stored", tmp_path)
    cat = Catalog()
    assert cat.annotate("web").annotated == 0
    Path("scorers.py").write_text(Path("scorers.py").read_text() + "\nprint()\n")
    (line,) = cat.annotate("web", dry_run=True).planned
    assert line.startswith("length: ") and line.endswith("(the function changed)")


KILLED = """
import os, signal

def version(batch):
    print(first := batch["n"][0].as_py(), file=open("calls", "a"), flush=True)
    if first == int(os.environ.get("DIES_AT", -1)):
        os.kill(os.getpid(), signal.SIGKILL)
    return [1] * len(batch)
"""


@pytest.mark.slow
@pytest.mark.parametrize("commits", [False, True])
def test_a_killed_update_keeps_its_work_and_mixes_no_versions(cat, numbers, monkeypatch, commits):
    def versions():
        return column(cat, "SELECT v FROM samples ORDER BY n")[::4]

    def update_dies_at(row):
        code = "from catalog import Catalog; from catalog.build import autosave\n"
        code += f"autosave._FIRST_SECONDS = 1000; autosave._MOST_BYTES = {0 if commits else 1e9}\n"
        with monkeypatch.context() as patch:
            patch.setenv("DIES_AT", str(row))
            assert run_python("-c", f"{code}Catalog().annotate('data')").status == -signal.SIGKILL

    Path("killed.py").write_text(KILLED)
    cat.annotate("data", function="killed.py:version", as_="v")
    edit("killed.py", "[1]", "[2]")
    update_dies_at(8)
    assert versions() == ([2, 2, None] if commits else [1, 1, 1]) and is_refused(cat, "v")

    Path("calls").write_text("")
    if commits:
        cat.annotate("data")
        assert (Path("calls").read_text().split(), versions()) == (["8"], [2, 2, 2])
    else:
        edit("killed.py", "[2]", "[3]")
        cat.annotate("data")
        assert versions() == [3, 3, 3]


def test_code_that_is_edited_before_a_worker_loads_it_is_refused(cat, numbers):
    Path("late.py").write_text("open('late.py', 'a').write('\\nprint()')\ndef f(b): return b['n']")
    with pytest.raises(ShardcatError, match="the function changed"):
        cat.annotate("data", function="late.py:f", as_="m")
