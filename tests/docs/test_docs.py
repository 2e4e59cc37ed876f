"""The manual is true: its examples run as written, it names every flag, and its links resolve."""

import io
import re
import runpy
import shlex
import shutil
import subprocess
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest

import loaders
from catalog import Catalog
from catalog.cli import commands
from tests.support import (
    CHECKOUT,
    EVERYTHING,
    column,
    fetch,
    image_bytes,
    media,
    run,
    write_arrow,
    write_bytes,
    write_jsonl,
    write_tar,
)
from tests.support.prose import PROSE, plain_verdicts

PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").rglob("*.md"))]
}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
RECIPES = dict(
    section.split("\n", 1) for section in PAGES[CHECKOUT / "docs/cookbook.md"].split("\n## ")[1:]
)


@pytest.fixture(scope="module")
def demo_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    with pytest.MonkeyPatch.context() as patch:
        # Its training is slow and leaves no file. `make wheel-check` runs it.
        patch.setattr(runpy, "run_path", lambda *_, **__: None)
        run("demo", folder / "made").ok()
    # Moved, so that no copy can fall back on the first folder's shards.
    return (folder / "made").rename(folder / "moved")


@pytest.fixture
def demo(demo_folder, tmp_path):
    shutil.copytree(demo_folder, tmp_path, dirs_exist_ok=True)


def shell_commands(script):
    """Each command's text. One goes on after a backslash, or while a quote is open."""
    command = ""
    for line in script.replace("\\\n", "").splitlines(keepends=True):
        command += line
        try:
            words = shlex.split(command, comments=True)
        except ValueError:
            continue
        if words:
            yield command, words
        command = ""
    assert not command


def follow(text):
    """Run the fenced blocks. A `text` block is what the last command or program printed."""
    blocks, printed = FENCED.findall(text), None
    assert blocks
    for language, code in blocks:
        if language == "sh":
            for command, words in shell_commands(code):
                if words[0] == "catalog":
                    printed = run(*words[1:]).ok()
                elif words[0] not in ("make", "pip"):
                    subprocess.run(["bash", "-ec", command], check=True)
        elif language == "text":
            assert printed == code
        elif named := re.match(r"# (\w+\.py)\n", code):  # A file to save.
            Path(named[1]).write_text(code)
        else:
            assert language == "python"
            Path("example.py").write_text(code)
            with redirect_stdout(io.StringIO()) as output:
                runpy.run_path("example.py", run_name="__main__")
            printed = output.getvalue()


def ids(cat, manifest):
    return column(cat, "SELECT sample_id FROM m", with_={"m": f"{manifest}.manifest"})


def values(cat, manifest, expression):
    sql = f"SELECT {expression} FROM m JOIN samples USING (sample_id)"
    return column(cat, sql, with_={"m": f"{manifest}.manifest"})


def test_readme(demo):
    Path("train.manifest").unlink()
    follow(PAGES[CHECKOUT / "README.md"])


def test_concepts_page():
    follow(PAGES[CHECKOUT / "docs/concepts.md"])


def test_sql_page(demo):
    follow(PAGES[CHECKOUT / "docs/sql.md"])


def test_changing_runs_page(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    follow(PAGES[CHECKOUT / "docs/changing-runs.md"])


def test_tokens_page():
    documents = [[11, 12, 13], [21, 22], [31, 32, 33, 34, 35], [41, 42, 43, 44]]
    source = Catalog("source.duckdb")
    source.build(write_arrow("source/a.arrow", {"input_ids": documents}))
    source.export(source.manifest(EVERYTHING, "all.manifest"), "web", as_="megatron")
    follow(PAGES[CHECKOUT / "docs/formats/tokens.md"])
    assert Path("long/part-00000-of-00001.idx").exists()


def test_media_page(demo):
    mask = np.tile(np.array([0, 1, 255], np.uint8), (30, 14))[:, :40]
    scene = {"jpg": image_bytes(media.photo(0, 30, 40), "JPEG"), "seg.png": image_bytes(mask)}
    write_tar("scenes/0.tar", {f"{n}.{end}": data for n in range(4) for end, data in scene.items()})
    for n in 1, 2:
        write_bytes(f"speech/{n}.flac", media.sound_bytes(media.tone(n), 8000))
        write_bytes(f"clips/class {n}/a.mp4", media.video_bytes(10))
    follow(PAGES[CHECKOUT / "docs/media.md"])


def require_tokenizers():
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        pytest.skip("the tokenizers cannot be downloaded")


def test_pretraining_and_fine_tuning_pages(monkeypatch, tmp_path):
    pytest.importorskip("trl")
    require_tokenizers()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    texts = [f"Page {n} says hello. " * n for n in range(1, 7)]
    turns = ([{"role": role, "content": t} for role in ("user", "assistant")] for t in texts)
    write_jsonl("corpus/0.jsonl", [{"text": text} for text in texts])
    write_jsonl("chats/0.jsonl", [{"messages": messages} for messages in turns])
    write_jsonl("pairs/0.jsonl", [{"prompt": t, "chosen": "Yes", "rejected": "No"} for t in texts])
    for page in "pretraining", "fine-tuning":
        follow(PAGES[CHECKOUT / f"docs/{page}.md"])
    assert {path.name for path in Path("runs").iterdir()} == {"sft", "trl-sft", "trl-dpo"}


def test_curation_page(demo):
    follow(PAGES[CHECKOUT / "docs/curation.md"])


def test_the_cookbook_cleans_a_corpus():
    require_tokenizers()
    good = list(dict.fromkeys(text for text in PROSE if all(plain_verdicts(text)[:2])))
    good = [text[:700] for text in good if all(plain_verdicts(text[:700])[:2])][:24:2]
    bad = ["Buy now! " * 60, "Too short.", good[1].upper(), good[9] + " More.", good[7] + " #" * 60]
    write_jsonl("web/0.jsonl", [{"text": text} for text in good[2:] + bad[:3]])
    write_jsonl("web/1.jsonl", [{"text": bad[3]}])
    write_jsonl("books/0.jsonl", [{"text": text} for text in good[:2] + bad[4:]])
    write_jsonl("eval.jsonl", [{"question": good[5][200:400]}])
    follow(recipe := RECIPES["Clean a corpus"])

    web, books, dataset = (
        loaders.ManifestDataset(f"{name}.manifest") for name in ("web", "books", "clean")
    )
    kept = [row["text"] for part in (web, books) for row in part]
    originals = [text.removesuffix(" More.").lower() for text in kept]  # Any row of a group.
    assert sorted(originals) == sorted(text.lower() for text in good if text != good[5])
    assert {row["text"] for row in dataset} == set(kept)
    mixed = [row["text"] for row in dataset if row["component"] == "web"]
    assert sorted(mixed) == sorted(row["text"] for row in web)  # Only the short one repeats.
    assert len(loaders.Loader(dataset, 2, batching=loaders.Pack("input_ids", 64))) > 1
    assert len(list(shell_commands(FENCED.findall(recipe)[0][1]))) < 10


def check_duplicates(cat):
    assert len(ids(cat, "unique")) == 2000
    assert list(Counter(values(cat, "capped", "txt")).values()) == [100] * 9


def check_decontamination(cat):
    assert len(ids(cat, "eval")) == 20
    for manifest in ("clean", "cleaner"):
        assert len(ids(cat, manifest)) == 1980
        assert not set(ids(cat, manifest)) & set(ids(cat, "eval"))


def check_splits(cat):
    train, held = (set(values(cat, name, "size")) for name in ("fit", "held"))
    assert not train & held
    assert len(ids(cat, "fit")) + len(ids(cat, "held")) == 2000


def check_curricula(cat):
    loader = loaders.Loader(loaders.ManifestDataset("annealed.manifest"), 100, shuffle=True)
    seen = [(set(batch["stage"].tolist()), batch["component"].count("best")) for batch in loader]
    assert seen == [({0}, 10)] * 10 + [({1}, 75)] * 4
    stages = fetch(cat, "SELECT stage, tokens FROM m", with_={"m": "growing.manifest"})
    assert stages == sorted(stages)


def check_bad_rows(cat):
    bad = "size = 25 AND colour = 'red'"
    assert any(values(cat, "train", bad))
    assert len(ids(cat, "repaired")) == values(cat, "train", bad).count(False)


CHECKS = {
    "Remove duplicates": check_duplicates,
    "Decontaminate": check_decontamination,
    "Split by group": check_splits,
    "Order a curriculum": check_curricula,
    "Leave out bad rows": check_bad_rows,
}


@pytest.mark.parametrize("title", list(RECIPES)[1:])
def test_cookbook(demo, cat, title):
    follow(RECIPES[title])
    CHECKS[title](cat)


def flags(command):
    """Each option's spellings."""
    return [tuple(p.opts) for p in command.params if p.param_type_name == "option"]


@pytest.mark.parametrize("name", commands.commands)
def test_every_command_and_flag_is_documented(name):
    own_pages = [text for text in PAGES.values() if re.search(rf"catalog {name}\b", text)]
    assert own_pages, f"No page mentions `catalog {name}`."
    uses = Counter(flag for command in commands.commands.values() for flag in flags(command))

    def is_documented(flag):
        # A flag that many commands share is described once.
        text = "\n".join(PAGES.values() if uses[flag] > 2 else own_pages)
        return any(re.search(rf"(?<![\w-]){spelling}(?![\w-])", text) for spelling in flag)

    assert [flag for flag in flags(commands.commands[name]) if not is_documented(flag)] == []


@pytest.mark.parametrize("name", commands.commands)
def test_each_command_has_an_example_in_its_help(name):
    assert f"catalog {name}" in run(name, "--help").ok().partition("Example")[2]


def links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", PAGES[page]))
    for target in re.findall(r"\]\(([^)\s]+)\)", prose):
        if "://" not in target:
            file, _, anchor = target.partition("#")
            yield (page.parent / file).resolve() if file else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", PAGES[page]), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_relative_links_resolve():
    broken = [
        (page.name, path.name, anchor)
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and path in PAGES and anchor not in anchors(path))
    ]
    assert broken == []


def test_readme_lists_every_page():
    readme = CHECKOUT / "README.md"
    assert PAGES.keys() - {readme} - {path for path, _ in links(readme)} == set()
