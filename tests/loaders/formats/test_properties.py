"""Each fast path agrees with the plain reader that it stands in for."""

import io
import json
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from loaders.arrays import address
from loaders.arrays.columns import as_list
from loaders.arrays.gather import Gather
from loaders.formats.base import File, Options
from loaders.formats.tar import fast_scan, format, walk
from loaders.formats.text import jsonl, lines
from tests.support import plain, write_tar

seeded = settings(
    max_examples=80,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

NAMES = st.lists(
    st.builds(str.__mul__, st.text("ab.é猫 =\n", min_size=1, max_size=3), st.sampled_from([1, 30])),
    min_size=1,
    max_size=3,
).map("/".join)
MEMBERS = st.tuples(
    NAMES,
    st.sampled_from([tarfile.REGTYPE] * 3 + [tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE]),
    st.sampled_from([0, 1, 511, 512, 513, 1024]),
    NAMES,
)
DIALECTS = st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])


def archive_of(members, dialect):
    """The archive, and where its members end."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=dialect) as archive:
        for at, (name, kind, size, target) in enumerate(members):
            info = tarfile.TarInfo(name)
            info.type, info.size = kind, size if kind == tarfile.REGTYPE else 0
            info.linkname = target if info.issym() or info.islnk() else ""
            try:
                archive.addfile(info, io.BytesIO(bytes([at]) * size))
            except ValueError:
                continue  # The name is too long for ustar.
        end = buffer.tell()
    return buffer.getvalue(), end


@seeded
@given(st.lists(MEMBERS, max_size=6), DIALECTS, st.floats(0, 1))
def test_tar_walker_agrees_with_tarfile_and_notices_any_cut(members, dialect, cut):
    data, end = archive_of(members, dialect)
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        expected = [
            (m.name, m.offset, m.linkname, archive.extractfile(m).read() if m.isfile() else b"")
            for m in archive
            if not m.isdir()
        ]
    found = walk.list_archive(data)
    assert [(m.name, m.start, m.link, walk.content(data, m)) for m in found] == expected
    for size in (int(cut * end), int(cut * end) // 512 * 512):
        with pytest.raises(ValueError):
            walk.list_archive(data[:size])


KEYS = st.lists(
    st.sampled_from(
        ["a", "b", "c1", "./d", "x/e", "x.y/f", "g.h", "._i", "__j__/k", "README", "é"]
    ),
    min_size=1,
    max_size=4,
)
EXTENSIONS = st.lists(
    st.sampled_from(["jpg", "JPG", "json", "txt", "l.png", "key"]), min_size=1, max_size=3
)


def plain_archive(names, mtime, content):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as out:
        for at, name in enumerate(names):
            body = b'{"n": %d}' % at if name.endswith(("json", "txt")) else content
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(body), mtime
            out.addfile(info, io.BytesIO(body))
    return buffer.getvalue()


def scanned(key_split):
    file = File("s.tar", Options(key_split=key_split))
    chunks = [
        (
            {name: array.to_pylist() for name, array in (chunk.values | chunk.lengths).items()},
            chunk.kinds,
            np.array(chunk.spans).tolist(),
        )
        for chunk in format.scan(file)
    ]
    return chunks, file.layout, file.warnings


def test_numpy_tar_listing_agrees_with_the_walker():
    taken = []

    @settings(seeded, max_examples=300)
    @given(
        KEYS,
        EXTENSIONS,
        st.sampled_from([0, 1.5]),
        st.integers(0, 3),
        st.sampled_from(["first", "last"]),
    )
    def compare(keys, members, mtime, kind, key_split):
        content = [b"", b"x" * 512, b"y" * 700, plain_archive(["inner.jpg"], 0, b"z")][kind]
        data = plain_archive(
            [f"{key}.{member}" for key in keys for member in members], mtime, content
        )
        Path("s.tar").write_bytes(data)
        taken.append(fast_scan.regular_samples(data, key_split == "last") is not None)
        fast = scanned(key_split)
        with mock.patch.object(fast_scan, "regular_samples", return_value=None):
            assert fast == scanned(key_split)

    compare()
    assert 10 < sum(taken) < len(taken)


def test_numpy_tar_listing_leaves_damage_to_the_walker():
    data = write_tar("s.tar", {f"{n}.jpg": b"x" * 600 for n in range(9)}).read_bytes()
    assert len(fast_scan.regular_samples(data, False).keys) == 9
    flipped = data[:1536] + b"7" + data[1537:]
    for damaged in (data[: 3 * 1536], data[: 3 * 1536 + 700], flipped, data + b"junk" * 128):
        assert fast_scan.regular_samples(damaged, False) is None


def test_tar_rows_parsed_together_agree_with_rows_parsed_alone():
    taken = []

    @settings(seeded, max_examples=400)
    @given(
        st.lists(st.sampled_from(["a", "bb", "x.y/f", "g.h", "._i", "é", "n" * 120]), min_size=1),
        st.lists(EXTENSIONS, min_size=1, max_size=2),
        st.sets(st.sampled_from(["key", "jpg", "json", "json/n", "json/m", "l.png", "png", "txt"])),
        st.sampled_from([0, 1.5]),
        st.sampled_from(["first", "last"]),
    )
    def compare(keys, members, fields, mtime, key_split):
        names = [
            f"{key}.{ext}" for at, key in enumerate(keys) for ext in members[at % len(members)]
        ]
        Path("s.tar").write_bytes(data := plain_archive(names, mtime, b"x" * 300 * len(keys[0])))
        file = File("s.tar", Options(key_split=key_split))
        for starts, lengths in filter(None, (chunk.spans for chunk in format.scan(file))):
            (maps := address.Maps()).put(0, pa.py_buffer(data))
            records = maps.ranges(0 * starts, starts, starts + lengths)
            together = format.parse_mapped(records, fields, file, ["jpg"])
            taken.append(together is not None)
            for row, (start, length) in enumerate(zip(starts, lengths, strict=True)):
                alone = format.parse(data[start : start + length], fields, file)
                for name in fields if together is not None else ():
                    assert alone.get(name) == (together[name][row] if name in together else None)

    compare()
    assert 40 < sum(taken) < len(taken) - 40


TEXTS = st.text('a é猫😀"\\\n\r\t\0\x85\u2028\ufeff', max_size=5)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**130), 2**130) | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=5,
)
LINES = st.tuples(
    st.dictionaries(st.sampled_from("abA"), JSON),
    st.booleans(),
    st.sampled_from(["\n", "\r\n", "\n\n", " \n \t\r\n"]),
)


@seeded
@given(st.lists(LINES, max_size=6), st.booleans(), st.booleans(), st.integers(1, 80))
def test_line_indexer_agrees_with_json_loads(rows, marked, finished, block):
    text = "".join(json.dumps(row, ensure_ascii=escaped) + end for row, escaped, end in rows)
    data = (text if finished else text.rstrip()).encode("utf-8-sig" if marked else "utf-8")
    Path("a.jsonl").write_bytes(data)
    file = File("a.jsonl", Options())

    with mock.patch.object(lines, "_BLOCK_BYTES", block):
        spans = [span for chunk in jsonl.scan(file) for span in zip(*chunk.spans, strict=True)]

    found = [jsonl.parse(data[start : start + size], None, file) for start, size in spans]
    expected = [json.loads(line) for line in text.split("\n") if line.strip()]
    assert repr(found) == repr(expected)


SMALL = st.integers(0, 100)
COLUMNS = [
    (pa.int8(), st.integers(-128, 127)),
    (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    (pa.uint64(), st.integers(0, 2**64 - 1)),
    (pa.float32(), st.floats(width=32, allow_nan=False)),
    (pa.float64(), st.floats(allow_nan=False)),
    (pa.bool_(), st.booleans()),
    *((kind, TEXTS) for kind in (pa.string(), pa.large_string(), pa.string_view())),
    *((kind, st.binary(max_size=4)) for kind in (pa.binary(), pa.large_binary())),
    (pa.dictionary(pa.int8(), pa.string()), TEXTS),
    (pa.list_(pa.int16()), st.lists(SMALL, max_size=3)),
    (pa.large_list(pa.float32()), st.lists(SMALL | st.none(), max_size=2)),
    (pa.list_(pa.uint8(), 2), st.tuples(SMALL, SMALL | st.none()).map(list)),
    (pa.list_(pa.list_(pa.int32(), 1), 2), st.tuples(st.tuples(SMALL), st.tuples(SMALL))),
    (pa.list_(pa.string()), st.lists(TEXTS, max_size=2)),
    (pa.struct({"a": pa.int64()}), st.fixed_dictionaries({"a": SMALL | st.none()})),
]


@st.composite
def batches(draw, columns):
    """A slice of a batch, which may have nulls or lack the column altogether."""
    kind, values = draw(st.sampled_from(columns))
    cells = draw(st.lists(values | st.none() if draw(st.booleans()) else values, max_size=6))
    batch = pa.record_batch({draw(st.sampled_from("xxxxy")): pa.array(cells, kind)})
    return batch.slice(draw(st.integers(0, min(2, len(cells)))), draw(st.integers(1, 6)))


@settings(seeded, max_examples=200)
@given(st.data())
def test_gather_agrees_with_to_pylist(data):
    columns = data.draw(st.lists(st.sampled_from(COLUMNS), min_size=1, max_size=3))
    shards = data.draw(st.lists(st.lists(batches(columns), max_size=4), min_size=1, max_size=3))
    gather, expected = Gather(), []
    for shard in shards:
        gather.extend(shard)
        expected += [row.get("x") for batch in shard for row in batch.to_pylist()]
        rows = np.array(data.draw(st.permutations(range(len(expected)))) * 2, np.int64)
        if len(rows):
            found = plain(as_list(gather.take(rows, ["x"])["x"]))
            assert found == [expected[row] for row in rows]
