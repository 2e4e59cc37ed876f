"""`--sql` spares a pattern some rows, and gives what DuckDB's plain query gives."""

import random
from contextlib import suppress

import duckdb
import pyarrow as pa
import pytest

from catalog.annotate.expression.patterns import required_texts
from catalog.annotate.expression.shortcuts import with_shortcuts
from loaders import ShardcatError
from tests.catalog.annotate.test_sql import define, values
from tests.support import write_jsonl

TEXTS = ["to a@b.org, c@d.net", "no one", None, "", "A@B", "it's 5%", "é@é\nx", "aX", "@"]
PIECES = r"""
    a a b b ab @ @ é - ] : , 1 0 ( ) ( ) | | ? * + . ^ $ { } [ \. \[ \] \\ \| \w \b \pL \p{Ll} \x61
    \141 \Q \E [ab] [^a] []a] [^]a] [a\]] [[:alpha:]] [+-[:alpha:] (?: (?i) (?m) (?s) (?P<n>
    {0} {2} {0,1} {1,} {,1} {01} +? ??
"""


@pytest.fixture
def texts(cat):
    write_jsonl("data/0.jsonl", [{"text": text, "other": "x"} for text in TEXTS])
    cat.build("data")


def is_rewritten(expression):
    return with_shortcuts(query := f"SELECT {expression}", []) != query


@pytest.mark.parametrize(
    ("pattern", "required"),
    [
        (r"[\w.+-]+@[\w-]+(\.[\w-]+)+", ["@", "."]),
        (r"\bhttps?://(www\.)?ab+c", ["http", "://", "ab", "c"]),
        (r"(?m)^.*(?:all|no) (rights){1,2}x{0,2}$", [" ", "rights"]),
        ("a@|b", []),
        ("(?i)a@", []),
        ("a(?s)*", []),
        (r"\x41@", []),
        ("[+-[:alpha:]|x]@", []),
    ],
)
def test_what_a_match_must_hold(pattern, required):
    assert required_texts(pattern) == required


def test_no_match_of_a_random_pattern_lacks_its_required_texts():
    rng, connection = random.Random(0), duckdb.connect(config={"threads": 1})
    letters = "aabb@@Aé-].[\\|,10 {}"
    samples = ["".join(rng.choices(letters, k=rng.randrange(7))) for _ in range(1000)]
    patterns = {"".join(rng.choices(PIECES.split(), k=rng.randrange(1, 7))) for _ in range(2000)}
    patterns = sorted(filter(required_texts, patterns))
    connection.register("samples", pa.table({"text": samples}))
    sql = "SELECT DISTINCT regexp_extract(text, $1) FROM samples WHERE regexp_matches(text, $1)"
    matched = 0
    for pattern in patterns:
        with suppress(duckdb.InvalidInputException):  # Not every one is a pattern.
            for (match,) in connection.execute(sql, [pattern]).fetchall():
                assert all(piece in match for piece in required_texts(pattern)), (pattern, match)
                matched += 1
    assert matched > 500


def test_values_are_those_of_the_plain_query(cat, texts):
    shortened = [
        r"regexp_replace(text, '\w+@\w+(\.\w+)+', '<\0>', 'g')",
        r"text.regexp_replace('\w*@', '#').regexp_replace('\d+%', '')",
        r"struct_pack(a := REGEXP_MATCHES(text, '\w''s'))::VARCHAR",
        r"regexp_replace(text, '(?m)^.@é$', '', 'gs')",
    ]
    left_alone = [
        r"regexp_replace(text, '\wx', '#', 'i')",
        r"regexp_replace(text, '.@?', '#', 'l')",
        r"regexp_replace(text, '\w@', NULL)",
        r"regexp_replace(text, '\w@', other)",
        r"regexp_replace(lower(text), '\w@', '#')",
        r"regexp_replace(text, 'a@\w', '#')",
        r"[regexp_replace(text, '\w@', '#') FOR text IN [other]][1]",
    ]
    assert all(map(is_rewritten, shortened)) and not any(map(is_rewritten, left_alone))
    expression = f"[{', '.join(shortened + left_alone)}]"
    rows = duckdb.connect().from_arrow(pa.table({"text": TEXTS, "other": ["x"] * len(TEXTS)}))
    assert values(cat, expression) == [value for (value,) in rows.select(expression).fetchall()]


def test_a_faulty_pattern_fails_though_no_row_could_match(cat, texts):
    expression = "regexp_replace(text, '[z-a]#', '')"
    assert is_rewritten(expression)
    with pytest.raises(ShardcatError, match="z-a"):
        values(cat, expression)


def test_a_macro_may_take_a_functions_name(cat, texts):
    define(cat, "CREATE MACRO regexp_matches(text, pattern) AS true")
    assert values(cat, r"regexp_matches(text, '\w#')") == [True] * len(TEXTS)
