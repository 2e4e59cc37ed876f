"""Arrow's parser of JSON lines, against the plain one."""

import json
import random

import pytest

from catalog.build.index_file import index_file
from loaders import ShardcatError
from loaders.formats.base import EDITION, File, Options
from loaders.formats.text import jsonl, lines
from tests.support import write_bytes

USUAL = {
    "s": '"2024-01-02"',
    "i": "7",
    "f": "0.25",
    "b": "true",
    "none": "null",
    "ids": "[1, 2]",
    "meta": '{"x": 0.5, "y": "a", "z": null}',
    "chat": '[{"role": "user", "n": [1.5]}]',
}
VALUES = [
    *("null", "true", "0", "-0", "-0.0", "1.0", "1e2", "01", "1.", ".5", "+1", "0x1", "1e999"),
    *("1e-400", "0.1234567890123456789012", "9007199254740993", "9223372036854775808", "1" * 400),
    *("NaN", "Inf", "-Inf", "Infinity", "-Infinity", "nan", '""', '"n/a"', '"7"', '"1.5"', "'a'"),
    *('"true"', r'"\ud83d\ude00"', r'"\ud800"', r'"\udc00"', r'"\u0000"', r'"\x"', '"a\tb"', '"é"'),
    *("[]", "{}", "[null]", "[[]]", "[1.0]", "[1, true]", "[1,]", "[{}]", '[{"n": [2]}]'),
    *('{"x": 1}', '{"y": "a", "x": 0.5}', '{"z": 1}', '{"x": 0.5, "x": 1.5}', '{"new": 1}'),
    "[" * 2000 + "]" * 2000,
]
LINES = [
    *(b"{}", b"[]", b"7", b"null", b'{"i": 1}{"i": 2}', b'{"i": 1,}', b' {"i": 1} ', b"{"),
    *(b'{"i": 1} {"i":\n2}', b'{"i": 1, "i": 2}', b'{"new": 1}', b'{"s": "\xff"}', b'{"i": 1}\0}'),
    *(b'{"s": "\xed\xa0\x80"}', b'\xef\xbb\xbf{"i": 1}', b'{"i": 1 /* one */}', b'{"\\u0069": 1}'),
    *(b'{"i": 1}\n\x0c\n{"i": 2}', b'{"i": 1}\r', b'{"i":\r1}', b'{"i": 1}\0{"i": 2}'),
]


def line(**changed):
    pairs = (f'"{name}": {value}' for name, value in (USUAL | changed).items())
    return f"{{{', '.join(pairs)}}}".encode()


@pytest.fixture
def both_ways(monkeypatch):
    """Checks a file of these lines, and says how many later blocks Arrow parsed."""
    monkeypatch.setattr(lines, "_BLOCK_BYTES", 400)
    taken, real = [], jsonl.columns_like
    monkeypatch.setattr(jsonl, "columns_like", lambda *a: taken.append(real(*a)) or taken[-1])

    def index(path, worth):
        monkeypatch.setattr(jsonl, "_WORTH_ARROW", worth)
        try:
            found = index_file(File(str(path), Options(edition=EDITION)), "jsonl", lambda _: False)
        except ShardcatError as error:
            return str(error)
        return [(n, f.type, f.big, repr(f.values.to_pylist())) for n, f in found.fields.items()]

    def check(later):
        taken.clear()
        path = write_bytes("a.jsonl", b"\n".join([line()] * 3 + later))
        assert index(path, 0) == index(path, 1 << 30), later
        return sum(map(bool, taken[1:]))

    return check


def test_usual_lines_are_left_to_arrow(both_ways):
    assert both_ways([line()] * 6) == 2


@pytest.mark.parametrize("name", USUAL)
def test_no_value_is_read_differently(both_ways, name):
    for value in VALUES:
        both_ways([line(**{name: value}), line(), line()])
        both_ways([line(**{name: value})] * 3)


def test_no_line_is_read_differently(both_ways):
    for odd in LINES:
        both_ways([odd, line(), line()])
        both_ways([line(), line(), odd])


def test_floats_and_text_come_out_the_same(both_ways):
    draw = random.Random(0)

    def drawn():
        text = "".join(chr(draw.choice([draw.randrange(0xD000), 0x1F600])) for _ in range(3))
        number = f"{draw.random() * 10 ** draw.randint(-320, 12):.{draw.randint(1, 25)}e}"
        return line(f=number, s=json.dumps(text, ensure_ascii=draw.random() < 0.5))

    assert both_ways([drawn() for _ in range(900)]) > 250
