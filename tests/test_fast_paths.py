"""Fast paths against the plain ones that stand beside them."""

import io
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import dataset_of, image_bytes, pixels, write_tar

from loaders import Loader, jpeg, memory
from loaders.formats import tar, tartable
from loaders.formats.base import File, Options

KEYS = st.lists(
    st.sampled_from(
        ["a", "b", "c1", "./d", "x/e", "x.y/f", "g.h", "._i", "__j__/k", "README", "é"]
    ),
    min_size=1,
    max_size=4,
)
MEMBERS = st.lists(
    st.sampled_from(["jpg", "JPG", "json", "txt", "l.png", "key"]), min_size=1, max_size=3
)


def archive(names, mtime, content):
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
        for chunk in tar.scan(file)
    ]
    return chunks, file.layout, file.warnings


def test_numpy_tar_listing_agrees_with_the_walker():
    taken = []

    @settings(max_examples=300, derandomize=True, deadline=None, database=None)
    @given(
        KEYS,
        MEMBERS,
        st.sampled_from([0, 1.5]),
        st.integers(0, 3),
        st.sampled_from(["first", "last"]),
    )
    def compare(keys, members, mtime, kind, key_split):
        content = [b"", b"x" * 512, b"y" * 700, archive(["inner.jpg"], 0, b"z")][kind]
        data = archive([f"{key}.{member}" for key in keys for member in members], mtime, content)
        Path("s.tar").write_bytes(data)
        taken.append(tartable.regular_samples(data, key_split == "last") is not None)
        fast = scanned(key_split)
        with mock.patch.object(tartable, "regular_samples", return_value=None):
            assert fast == scanned(key_split)

    compare()
    assert 10 < sum(taken) < len(taken)


def test_numpy_tar_listing_leaves_damage_to_the_walker():
    data = write_tar("s.tar", {f"{n}.jpg": b"x" * 600 for n in range(9)}).read_bytes()
    assert len(tartable.regular_samples(data, False).keys) == 9
    flipped = data[:1536] + b"7" + data[1537:]
    for damaged in (data[: 3 * 1536], data[: 3 * 1536 + 700], flipped, data + b"junk" * 128):
        assert tartable.regular_samples(damaged, False) is None


def test_tar_rows_parsed_together_agree_with_rows_parsed_alone():
    taken = []

    @settings(max_examples=400, derandomize=True, deadline=None, database=None)
    @given(
        st.lists(st.sampled_from(["a", "bb", "x.y/f", "g.h", "._i", "é", "n" * 120]), min_size=1),
        st.lists(MEMBERS, min_size=1, max_size=2),
        st.sets(st.sampled_from(["key", "jpg", "json", "json/n", "json/m", "l.png", "png", "txt"])),
        st.sampled_from([0, 1.5]),
        st.sampled_from(["first", "last"]),
    )
    def compare(keys, members, fields, mtime, key_split):
        names = [
            f"{key}.{ext}" for at, key in enumerate(keys) for ext in members[at % len(members)]
        ]
        Path("s.tar").write_bytes(data := archive(names, mtime, b"x" * 300 * len(keys[0])))
        file = File("s.tar", Options(key_split=key_split))
        for starts, lengths in filter(None, (chunk.spans for chunk in tar.scan(file))):
            base = memory.address_of(pa.py_buffer(data)) + starts
            together = tar.parse_mapped(base, base + lengths, fields, file, ["jpg"])
            taken.append(together is not None)
            for row, (start, length) in enumerate(zip(starts, lengths, strict=True)):
                alone = tar.parse(data[start : start + length], fields, file)
                for name in fields if together is not None else ():
                    assert alone.get(name) == (together[name][row] if name in together else None)

    compare()
    assert 40 < sum(taken) < len(taken) - 40


def test_images_decoded_in_place_are_those_decoded_alone(cat):
    images = [Image.fromarray(pixels(n, 16, 24)) for n in range(12)]
    formats = {3: ("PNG", {}), 5: ("JPEG", {"optimize": True})}
    members = {}
    for n, image in enumerate(images):
        name, options = formats.get(n, ("JPEG", {}))
        members |= {f"{n}.cls": b"%d" % n, f"{n}.jpg": image_bytes(image, name, **options)}
    write_tar("data/s.tar", members)
    cat.build("data")
    for size in (None, 8):
        dataset = dataset_of(cat, images="tensor", image_size=size)
        (batch,) = Loader(dataset, 12)
        assert batch["cls"].tolist() == list(range(12))
        assert torch.equal(batch["jpg"], torch.stack([dataset[n]["jpg"] for n in range(12)]))


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_header_agrees_with_pillow(mode, progressive):
    image, exif = Image.fromarray(pixels(0, 30, 50)).convert(mode), Image.Exif()
    exif[0x0112] = 6
    for options in ({}, {"exif": exif}):
        data = image_bytes(image, "JPEG", progressive=progressive, **options)
        expected = 30, 50, bool(options), data.index(b"\xff\xda") + 2
        assert jpeg.inspect(data) == (None if mode == "CMYK" else expected)
        assert all(jpeg.inspect(data[:size]) is None for size in range(0, 100, 7))
