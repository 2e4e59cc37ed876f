"""JSONL, TSV and CSV as people save them give the right rows, or a message with the cause."""

import base64
import bz2
import gzip
import json
import lzma
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from catalog import ShardcatError
from loaders.formats.compression import zstd
from tests.support import (
    column,
    dataset_of,
    fetch,
    image_bytes,
    pixels,
    refusals,
    rows_of,
    run,
    write_bytes,
)


def write_all(files):
    for name, content in files.items():
        Path("data").mkdir(exist_ok=True)
        Path("data", name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [f"data/{name}" for name in files]


def rows_by_file(cat, files, **options):
    cat.build(write_all(files), **options)
    found = {name: [] for name in files}
    for row in rows_of(cat, "SELECT sample_id, shard AS origin FROM samples"):
        found[row.pop("origin")].append(row)
    return found


def assert_refused(cat, cases, **options):
    """`cases` gives each file's content, and words from the message that it must get."""
    paths = write_all({name: content for name, (content, _) in cases.items()})
    bad = refusals(cat, paths, **options)
    assert bad.keys() == cases.keys()
    for name, (_, words) in cases.items():
        assert name in bad[name]
        assert words in bad[name]


def test_jsonl_in_any_dress_gives_the_rows_of_json_loads(cat):
    rows = [{"text": "a\u2028b\x85é", "list": [1, "x", None]}, {"text": "", "list": [1.5, True]}]
    one, two = (json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in rows)
    long_window = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    skippable = b"\x50\x2a\x4d\x18\1\0\0\0x"
    files = {
        "bom.jsonl": b"\xef\xbb\xbf" + one + two,
        "crlf.jsonl": (one + two).replace(b"\n", b"\r\n"),
        "cr.jsonl": (one + two).replace(b"\n", b"\r"),
        "blank.jsonl": b"\n" + one + b" \t\r\n\n" + two.rstrip(),
        "utf16.jsonl": (one + two).decode().encode("utf-16"),
        "lines.json.gz": gzip.compress(one + two),
        "array.json": json.dumps(rows),
        "indented.json": json.dumps(rows, indent=2),
        "frames.jsonl.gz": gzip.compress(one) + gzip.compress(two),
        "padded.jsonl.gz": gzip.compress(one) + bytes(100_000) + gzip.compress(two) + bytes(9),
        "frames.jsonl.zst": skippable + zstd.compress(one) + zstd.compress(two),
        "frames.jsonl.bz2": bz2.compress(one) + bz2.compress(two),
        "frames.jsonl.xz": lzma.compress(one) + lzma.compress(two),
        "long.jsonl.zst": long_window.compress(one + two) + long_window.flush(),
        "gzip-inside.jsonl": gzip.compress(one + two),
    }
    assert rows_by_file(cat, files) == dict.fromkeys(files, rows)
    assert set(column(cat, "SELECT text FROM samples")) == {row["text"] for row in rows}


def test_json_values_that_are_no_objects_are_rows_of_one_column(cat):
    found = rows_by_file(cat, {"array.json": '["a", "b"]', "lines.jsonl": '["a", "b"]\n'})
    assert found == {
        "array.json": [{"value": "a"}, {"value": "b"}],
        "lines.jsonl": [{"value": ["a", "b"]}],
    }


def test_line_of_twenty_megabytes(cat):
    rows = [{"text": "short"}, {"text": "x" * 20_000_000}, {"text": "last"}]
    assert rows_by_file(cat, {"a.jsonl": "\n".join(map(json.dumps, rows))}) == {"a.jsonl": rows}


def test_damaged_json_is_refused(cat):
    lines = b"".join(b'{"n": %d}\n' % (n * n) for n in range(2000))
    packers = {"gz": gzip, "zst": zstd, "bz2": bz2, "xz": lzma}
    cases = {
        "half-line.jsonl": (b'{"a": 1}\n\n{"a": ', "line 3 is not JSON"),
        "latin.jsonl": (b'{"a": "caf\xe9"}', "UTF-8"),
        "half-array.json": (b'[{"a": 1},\n{"a": 2}', "starts as a JSON array"),
        "pointer.jsonl": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    }
    for suffix, module in packers.items():
        packed = module.compress(lines)
        cases[f"half.jsonl.{suffix}"] = packed[: len(packed) // 2], "cut short"
        cases[f"second.jsonl.{suffix}"] = packed + packed[: len(packed) // 2], "cut short"
        cases[f"spoilt.jsonl.{suffix}"] = packed + b"?" + packed[1:], "damaged"
    packed = gzip.compress(lines)
    cases["sum.jsonl.gz"] = packed[:-8] + bytes(4) + packed[-4:], "damaged"
    cases["block.jsonl.gz"] = packed[:10] + b"\xff" + packed[11:], "damaged"
    cases["junk.jsonl.gz"] = packed + bytes(9) + b"?", "damaged"
    cases["name.jsonl.gz"] = packed[:3] + b"\x08" + packed[4:10] + b"n" * (1 << 20), "damaged"
    assert_refused(cat, cases)


def test_tsv_cells_are_as_typed(cat):
    cells = ['"unclosed', "null", "NA", "000000522418", '{"a": [1, 2]}', " é ", "\\n", ""]
    text = "id\tcell\n" + "".join(f"{at}\t{cell}\n" for at, cell in enumerate(cells))
    files = {
        "plain.tsv": text,
        "windows.tsv": "\ufeff" + text.replace("\n", "\r\n"),
        "mac.tsv": text.replace("\n", "\r"),
        "utf16.tsv": text.encode("utf-16"),
        "utf32.tsv": text.encode("utf-32"),
        "packed.tsv.gz": gzip.compress(text.encode()),
        "trailing.tsv": text.replace("\n", "\t\n"),
        "gaps.tsv": text.replace("\n", "\n\n\t\n"),
    }
    rows = [{"id": at, "cell": cell} for at, cell in enumerate(cells)]
    assert rows_by_file(cat, files) == dict.fromkeys(files, rows)
    assert column(cat, "SELECT cell FROM samples WHERE shard = 'plain.tsv' ORDER BY id") == cells


@pytest.mark.parametrize(("suffix", "gap"), [("tsv", b"\t"), ("csv", b",")])
def test_columns_name_a_headerless_file_and_base64_cells_decode(cat, suffix, gap):
    image = image_bytes(pixels())
    cells = [base64.b64encode(image), base64.urlsafe_b64encode(image).rstrip(b"="), b""]
    lines = (b"00%d%s%s\n" % (at, gap, cell) for at, cell in enumerate(cells))
    write_bytes(f"data/a.{suffix}", b"".join(lines))

    run("build", "data", "--columns", "id,image", "--base64", "image").ok()

    expected = [("000", len(image)), ("001", len(image)), ("002", None)]
    assert fetch(cat, "SELECT id, image_length FROM samples ORDER BY id") == expected
    assert [row["image"] for row in rows_of(cat, images="bytes")] == [image, image, None]
    np.testing.assert_array_equal(dataset_of(cat)[1]["image"], pixels())


def test_tsv_bytes_decide_over_line_index_and_name(cat, caplog):
    text, rows = "é\t1\nb\t2\n", [{"k": "é", "v": 1}, {"k": "b", "v": 2}]
    wrong = {"stale": "0\n7\n", "short": "0\n", "characters": "0\n4\n", "garbled": "zero"}
    write_all({f"{name}.lineidx": index for name, index in (wrong | {"right": "0\n5\n"}).items()})
    write_all({"binary.lineidx.8b": np.array([0, 5], "<i8").tobytes()})
    stems = [*wrong, "right", "binary", "missing", "count-2", "count-3"]
    files = {f"{stem}.tsv": text for stem in stems}

    assert rows_by_file(cat, files, columns=["k", "v"]) == dict.fromkeys(files, rows)

    assert not caplog.messages
    said = str(cat.build("data", name="again", columns=["k", "v"]).understood)
    assert all(f"{name}.lineidx is ignored" in said for name in wrong)
    assert "count-3.tsv has 2 rows, not the 3 in its name" in said


@pytest.mark.parametrize("columns", [["k", "v"], []])
def test_tsv_that_ends_before_its_line_index_is_refused(cat, columns):
    write_all({"a.tsv": "a\tb\nx\ty\n", "a.lineidx": "0\n4\n8\n12\n"})
    with pytest.raises(ShardcatError, match=r"a\.tsv is cut short.*a\.lineidx"):
        cat.build("data", columns=columns)
    write_all({"a.lineidx": "0\n4\n8\n"})
    assert cat.build("data", columns=columns).rows == (2 if columns else 1)


def test_tsv_that_would_be_misread_is_refused(cat):
    cases = {
        "ragged.tsv": ("a\tb\n1\t2\n3\n", "line 3 has 1 cells, not 2"),
        "headerless.tsv": ("000012\tx\n", "--columns"),
        "title.tsv": ("Report\t\t\n1\t2\t3\n", "--header 2"),
        "quoted.tsv": ('"a"\t"b"\n"1\t2\n3\t4\n', "line 2 opens a quote"),
        "latin.tsv": (b"a\tb\n1\tcaf\xe9\n", "line 2 is not UTF-8"),
        "unmarked.tsv": ("a\tb\n1\t2".encode("utf-16-le"), "UTF-16"),
    }
    assert_refused(cat, cases)


def test_bad_base64_is_refused(cat):
    cases = {
        "cell.tsv": ("a\tb\n1\tQQ==\n2\t!?\n", "line 3 has a cell 'b' that is not base64"),
        "cell.csv": ("a,b\n1,QQ==\n2,!?\n", "line 3 has a cell 'b' that is not base64"),
        "name.tsv": ("a\tc\n1\tQQ==\n", "has no column 'b'"),
    }
    assert_refused(cat, cases, base64=["b"])


def test_csv_in_any_dress_gives_the_clean_rows(cat, caplog):
    clean = 'n,text,score\n1,"é,\n""x""",0.5\n2,b,\n'
    files = {
        "clean.csv": clean,
        "windows.csv": '\ufeffn,text,score\r\n1,"é,\n""x""",0.5\r\n2,b,',
        "utf16.csv": clean.encode("utf-16"),
        "european.csv": 'n;text;score\n1;"é,\n""x""";0,5\n2;b;\n',
        "excel.csv": 'sep=|\nn|text|score\n1|"é,\n""x"""|0.5\n2|b|\n',
        "spaced.csv": 'n, text, score\n1, "é,\n""x""", 0.5\n2, b, \n',
        "gaps.csv": '\nn,text,score,\n,,,\n1,"é,\n""x""",0.5,\n\n2,b,,\n',
        "packed.csv.gz": gzip.compress(clean.encode()),
    }
    rows = [{"n": 1, "text": 'é,\n"x"', "score": 0.5}, {"n": 2, "text": "b", "score": None}]
    assert rows_by_file(cat, files) == dict.fromkeys(files, rows)
    assert not caplog.messages


def test_csv_column_is_typed_only_if_nothing_is_lost(cat):
    texts = {
        "zeros": ["007", "8"],
        "huge": [str(2**64), "1"],
        "inexact": [str(2**53 + 1), "0.5"],
        "overflow": ["1e+999", "1"],
        "signed": ["+3", "1"],
        "lists": ["1,200", "7"],
        "day": ["2024-01-02", "2024-01-03"],
    }
    typed = {"big": [2**53 + 1, -1], "score": [1, 0.4], "ok": [True, False]}
    columns = texts | typed
    lines = [columns, *zip(*columns.values(), strict=True)]
    text = "\n".join(",".join(f'"{cell}"' for cell in line) for line in lines)

    assert pa.Table.from_pylist(rows_by_file(cat, {"a.csv": text})["a.csv"]).to_pydict() == columns
    assert cat.query("FROM samples ORDER BY row_idx").select(list(columns)).to_pydict() == columns


def test_csv_that_would_be_misread_is_refused(cat):
    cases = {
        "unquoted.csv": ("text\nwell, yes\noh, no\n", "line 2 has 2 cells"),
        "padded-title.csv": ("Report,\n1,2\n", "--header 2"),
        "unclosed.csv": ('a,b\n1,"x\n2,y\n', "line 2 opens a quote"),
        "ragged.csv": ("a,b\n1,2,3\n", "line 2 has 3 cells"),
        "latin.csv": ("a,b\n1,café\n".encode("cp1252"), "--encoding cp1252"),
        "points.csv": ("a;b\n1.200;0,75\n7;3\n", "may separate thousands"),
        "commas.csv": ("a;b\n1,200;0.5\n", "may separate thousands"),
    }
    assert_refused(cat, cases)


def test_file_of_no_known_format_is_refused(cat):
    with pytest.raises(ShardcatError, match=r"Cannot tell the format of .*a\.words"):
        cat.build(write_all({"a.words": "words"}))


def test_tsv_whose_whole_header_is_quoted_has_its_quotes_removed(cat):
    write_bytes("data/s.tsv", b'"id"\t"said"\n"007"\t"a ""b"""\n8\t""\n')
    cat.build("data")
    assert rows_of(cat) == [{"id": "007", "said": 'a "b"'}, {"id": "8", "said": ""}]
    assert column(cat, "SELECT said FROM samples ORDER BY row_idx") == ['a "b"', ""]
