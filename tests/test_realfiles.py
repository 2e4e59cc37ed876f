"""Files from other writers go through build, query and a stock DataLoader unchanged."""

import io
import math
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import EVERYTHING, column, dataset_of, plain, without_ids
from torch.utils.data import DataLoader

from catalog import ShardcatError

BROKEN = (
    "datapage_v1-corrupt-checksum.parquet",
    "rle-dict-uncompressed-corrupt-checksum.parquet",
    "incorrect_map_schema.parquet",
)
# pyarrow reads these, but cannot turn their times into Python's.
FAR_TIMES = ("int96_from_spark.parquet", "nested_structs.rust.parquet")


def loaded(cat, sql=EVERYTHING, **options):
    loader = DataLoader(dataset_of(cat, sql, **options), 512, collate_fn=without_ids)
    return [row for batch in loader for row in batch]


def comparable(value):
    """The value with NaN as something that equals itself."""
    if isinstance(value, dict):
        return {name: comparable(item) for name, item in value.items()}
    if isinstance(value, list):
        return [comparable(item) for item in value]
    return "NaN" if isinstance(value, float) and math.isnan(value) else value


def test_save_to_disk_folder(cat, realfiles):
    folder = realfiles / "otermtools.rag/tests/data/dataset"
    expected = pa.ipc.open_stream(folder / "data-00000-of-00001.arrow").read_all().to_pylist()
    cat.build(folder)
    assert plain(loaded(cat)) == expected


def test_webdataset_sample(cat, realfiles):
    path = realfiles / "webdataset/testdata/sample.tgz"
    with tarfile.open(path) as tar:
        members = {member.name: tar.extractfile(member).read() for member in tar}
    keys = dict.fromkeys(name.partition(".")[0] for name in members)
    expected = [
        {"key": key, "cls": int(members[f"{key}.cls"]), "png": members[f"{key}.png"]}
        for key in keys
    ]

    cat.build(path)

    assert column(cat, "SELECT cls FROM samples ORDER BY row_idx") == [r["cls"] for r in expected]
    assert loaded(cat, images="bytes") == expected
    for row, stored in zip(loaded(cat), expected, strict=True):
        image = Image.open(io.BytesIO(stored["png"])).convert("RGB")
        np.testing.assert_array_equal(row["png"], image)


def test_parquet_testing_ordinary_files(cat, realfiles, subtests):
    folder = realfiles / "parquet-testing/data"
    paths = [p for p in folder.glob("*.parquet") if p.name not in BROKEN + FAR_TIMES]
    assert len(paths) > 50
    for path in sorted(paths):
        with subtests.test(path.name):
            cat.path.unlink(missing_ok=True)
            expected = pq.ParquetFile(path).read().to_pylist()
            assert cat.build(path).rows == len(expected)
            if expected:
                assert comparable(plain(loaded(cat))) == comparable(plain(expected))


@pytest.mark.filterwarnings("ignore:no explicit representation of timezones")
@pytest.mark.parametrize("name", FAR_TIMES)
def test_parquet_times_beyond_pythons_range_come_as_numpy_times(cat, realfiles, name):
    path = realfiles / "parquet-testing/data" / name
    table = pq.read_table(path)
    cat.build(path)
    rows = loaded(cat)

    def check(values, stored):
        if pa.types.is_struct(stored.type):
            for field, child in zip(stored.type, stored.flatten(), strict=True):
                check([value[field.name] for value in values], child)
        elif pa.types.is_timestamp(stored.type):
            expected = stored.to_numpy(zero_copy_only=False)
            np.testing.assert_array_equal(np.array(values, expected.dtype), expected)
        else:
            assert values == stored.to_pylist()

    check(rows, table.to_struct_array().combine_chunks())


@pytest.mark.parametrize("name", BROKEN)
def test_broken_parquet_is_refused_by_name(cat, realfiles, name):
    with pytest.raises(ShardcatError, match=name):
        cat.build(realfiles / "parquet-testing/data" / name)
