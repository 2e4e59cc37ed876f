"""One field of a dataclass gives a flag, a keyword and a recipe's words."""

import inspect
from dataclasses import dataclass, field
from typing import Annotated

import click
import pytest
from click.testing import CliRunner

from catalog import Catalog, ShardcatError
from catalog.cli import commands, table
from catalog.cli.options import flags_of
from catalog.options import (
    COLUMNS,
    COUNT,
    INTEGER,
    SWITCH,
    CommandOptions,
    Option,
    keywords_of,
    one_of,
    words_of,
)
from loaders.manifest.file import Manifest
from tests.support import write_bytes


@dataclass(frozen=True, kw_only=True)
class Draw(CommandOptions):
    max_rows: Annotated[int | None, Option(COUNT, "Take at most N rows.")] = None
    seed: Annotated[int, Option(INTEGER, "Fixes the draw.")] = 7
    kind: Annotated[str | None, Option(one_of("a", "b"), "Its kind.", keyword="as_")] = None
    keep: Annotated[list[str], Option(COLUMNS, "Columns.")] = field(default_factory=list)
    quiet: Annotated[bool, Option(SWITCH, "Print nothing.", recorded=False)] = False


@keywords_of(Draw)
def draw(**options):
    return Draw.parse(**options)


@click.command()
@flags_of(Draw)
def draw_command(**options):
    return draw(**options)


def test_flags_keywords_and_words_give_the_same_request():
    def by_flags(*words):
        return draw_command.main(words, standalone_mode=False)

    request = draw(max_rows="5k", seed=0, as_="b", keep=("x", "y"))
    words = list(words_of(request.given()))

    assert request == Draw(max_rows=5000, seed=0, kind="b", keep=["x", "y"])
    assert " ".join(words) == "--max-rows 5000 --seed 0 --as b --keep x --keep y"
    assert by_flags(*words) == request
    assert by_flags() == draw() == draw(max_rows=None, keep=None) == Draw()
    assert by_flags("--quiet").quiet
    assert draw(seed=7, quiet=True, keep=()).given() == {}


def test_help_has_the_text_and_the_default():
    shown = " ".join(CliRunner().invoke(draw_command, ["--help"]).output.split())
    assert "--max-rows N Take at most N rows. --seed N Fixes the draw. [default: 7]" in shown
    assert "--as [a|b] Its kind." in shown


def test_wrong_keywords_and_values_are_named(cat):
    with pytest.raises(TypeError, match=r"Catalog\.select.*unexpected keyword argument 'tokenz'"):
        cat.select("m", tokenz=5)
    with pytest.raises(TypeError, match=r"unexpected keyword argument 'source'"):
        cat.select("m", rows=5, source="web")
    with pytest.raises(TypeError, match=r"Catalog\.dedup.*'on'"):
        cat.dedup("web")
    with pytest.raises(ShardcatError, match=r"--as is 'c'. Choose a or b"):
        draw(as_="c")


@pytest.mark.parametrize(
    "name",
    ["build", "annotate", "dedup", "select", "mix", "remaining", "export", "trace", "verify"],
)
def test_a_method_shows_its_command_s_flags_as_keywords(name):
    keywords = inspect.signature(getattr(Catalog, name)).parameters
    flags = {p.name for p in commands.commands[name].params if p.param_type_name == "option"}
    named = {key for key, p in keywords.items() if p.kind is p.KEYWORD_ONLY}
    assert named <= flags - {"catalog", "as_json"} <= keywords.keys()


def test_every_flag_says_what_it_does():
    flags = (
        p for c in commands.commands.values() for p in c.params if p.param_type_name == "option"
    )
    assert [p.opts for p in flags if not p.help or p.help.startswith("[")] == []


def test_recipes_keep_the_words_that_earlier_releases_stored(cat, numbers):
    def last_words(report):
        words = Manifest(report).header.origin.recipe[-1].words[1:-2]
        return " ".join(words).replace("\0", "").replace(f"{cat.path.parent}/", "")

    tables = {"t": write_bytes("t.csv", b"n\n1\n")}
    a = cat.manifest(
        "SELECT sample_id, sample_id AS r FROM samples",
        "a",
        with_=tables,
        allow_incomplete=True,
        ref="r",
    )
    b = cat.select(
        "b", with_=tables, per="n < 5", seed=2, by="n", rows="0.004k", from_=a, lowest=True
    )
    mixed = cat.mix({a: 1, b: "0.5"}, "c", size="0.01k", reuse=True)

    assert last_words(a).endswith("FROM samples --ref r --allow-incomplete --with t=t.csv")
    assert last_words(b) == (
        "select --from a --rows 4 --by n --lowest --seed 2 --per n < 5 --shortfall error "
        "--with t=t.csv"
    )
    assert last_words(mixed) == "mix a=1 b=0.5 --unit rows --size 0.01k --seed 0"


def test_the_list_of_commands_has_the_first_line_of_each_help():
    listed = {command.name: command.help for command in table.outline()}
    assert listed == {c.name: c.help.splitlines()[0] for c in commands.commands.values()}
