"""A TSV's base64 payload is measured, and not decoded, when it is indexed."""

import base64

import numpy as np
import pytest

from catalog import ShardcatError
from loaders.formats.text import lines
from tests.support import column, dataset_of, image_bytes, pixels, rows_of, write_bytes


def test_lengths_are_those_of_the_decoded_cells(cat, monkeypatch):
    monkeypatch.setattr(lines, "_BLOCK_BYTES", 300)
    rng = np.random.default_rng(0)
    values = [b""] * 90 + [rng.bytes(size) for size in [200, 201, 202, 1, 2, 3, 0] * 4]
    spellings = (
        base64.b64encode,
        lambda value: base64.urlsafe_b64encode(value).rstrip(b"="),
        lambda value: b" " + base64.b64encode(value) + b" ",
    )
    small = base64.b64encode(b"ab")
    cells = (spellings[at % 3](value) for at, value in enumerate(values))
    write_bytes("s.tsv", b"".join(b"%s\t%s\r\n" % (small, cell) for cell in cells))
    cat.build("s.tsv", columns="small,large", base64=["small", "large"])

    assert column(cat, "SELECT large_length FROM samples") == [len(v) or None for v in values]
    assert column(cat, "SELECT DISTINCT small FROM samples") == [b"ab"]
    assert [row["large"] for row in rows_of(cat)] == [value or None for value in values]


def test_a_bad_payload_cell_is_a_bad_row_when_it_is_read(cat):
    good = base64.b64encode(image_bytes(pixels()))
    write_bytes("s.tsv", b"\n".join([b"not base64!", good, good, good]))
    cat.build("s.tsv", columns="image", base64="image")
    assert dataset_of(cat)[1]["image"].size == (8, 6)
    with pytest.raises(ShardcatError, match=r"s\.tsv row 0 .*cannot be read"):
        dataset_of(cat)[0]
    assert len(cat.verify(deep=True).problems) == 1
