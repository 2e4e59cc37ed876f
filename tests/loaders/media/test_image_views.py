"""`loaders.Image`: its pixels, its geometry and its random draws."""

import io
import math
import random

import numpy as np
import PIL.Image
import pytest
import torch

from loaders import GroupBy, Image, Loader, ShardcatError
from tests.support import dataset_of, image_bytes, read_all, write_parquet, write_tar
from tests.support.media import error, photo, resized_and_centred

BILINEAR = PIL.Image.Resampling.BILINEAR


def build(cat, **columns):
    write_parquet("data/s.parquet", columns)
    cat.build("data")


def decoded(cat, decoder, sql="SELECT sample_id FROM samples"):
    return [row["x"] for row in read_all(dataset_of(cat, sql, decoders={"x": decoder}))]


def opened(content):
    return PIL.Image.open(io.BytesIO(content)).convert("RGB")


def times(count):
    return f"SELECT sample_id FROM samples, range({count}) ORDER BY ALL"


def ruler(height, width):
    """Red is each pixel's row, and green its column."""
    rows, columns = np.indices((height, width), np.uint8)
    return np.dstack([rows, columns, rows])


def boxes_of(views):
    """Top, left, height and width, of views of a ruler that are at least as large as it."""
    edges = np.array([(v[0].min(), v[1].min(), v[0].max(), v[1].max()) for v in views], int)
    return np.hstack([edges[:, :2], edges[:, 2:] - edges[:, :2] + 1])


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_resize_and_centre_crop_are_within_a_level_of_pillow(cat, format):
    sizes = [(150, 200), (201, 133), (97, 97), (40, 51), (64, 77), (64, 79), (70, 900)]
    contents = [image_bytes(photo(0, *size), format) for size in sizes]
    build(cat, x=contents)
    for found, content in zip(decoded(cat, Image(56, resize=64)), contents, strict=True):
        mean, most = error(found, resized_and_centred(opened(content), 64, 56))
        assert mean < 0.1 and most <= 1


@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 0}, {"progressive": True}, {"restart_marker_rows": 1}]
)
def test_shrinking_while_decoding_stays_close_to_pillow(cat, options):
    sizes = [(270, 333), (521, 700), (1100, 1031)]
    contents = [image_bytes(photo(1, *size), "JPEG", quality=90, **options) for size in sizes]
    build(cat, x=contents)
    for found, content in zip(decoded(cat, Image(56, resize=64)), contents, strict=True):
        mean, most = error(found, resized_and_centred(opened(content), 64, 56))
        assert mean < 1.5 and most <= 12


@pytest.mark.parametrize("options", [{}, {"subsampling": 0}, {"subsampling": 1}])
def test_a_random_crop_is_pillows_crop_and_resize(cat, options):
    """The ruler, which follows the photo, tells where each crop was."""
    content = image_bytes(photo(2, 100, 120), "JPEG", **options)
    build(cat, x=[content], ruler=[image_bytes(ruler(100, 120))])
    decoders = {"x": Image(128, crop="random", flip=0.5), "ruler": Image(mode=None, like="x")}
    rows = read_all(dataset_of(cat, times(60), decoders=decoders))
    flips = [bool(row["ruler"][1, 0, 0] > row["ruler"][1, 0, -1]) for row in rows]
    assert 15 < sum(flips) < 45
    boxes = boxes_of([row["ruler"] for row in rows])
    for row, (top, left, height, width), flip in zip(rows, boxes, flips, strict=True):
        crop = opened(content).crop((left, top, left + width, top + height))
        expected = np.asarray(crop.resize((128, 128), BILINEAR))[:, :: -1 if flip else 1]
        assert error(row["x"], expected)[1] <= 1


def published_box(height, width, rng):
    """RandomResizedCrop, as torchvision's documentation and Szegedy et al. describe it."""
    for _ in range(10):
        area = height * width * rng.uniform(0.08, 1)
        ratio = math.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3)))
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            return rng.randint(0, height - rows), rng.randint(0, width - columns), rows, columns
    rows, columns = min(height, round(width * 4 / 3)), min(width, round(height * 4 / 3))
    return (height - rows) // 2, (width - columns) // 2, rows, columns


@pytest.mark.parametrize("size", [(45, 60), (64, 9)])
def test_random_crops_have_the_published_distribution(cat, size):
    build(cat, x=[image_bytes(ruler(*size))])
    found = boxes_of(decoded(cat, Image(64, crop="random", mode=None), times(3000)))
    rng = random.Random(0)
    expected = np.array([published_box(*size, rng) for _ in range(30_000)])

    def measures(boxes):
        return *boxes.T, boxes[:, 2] * boxes[:, 3], boxes[:, 3] / boxes[:, 2]

    for ours, theirs in zip(measures(found), measures(expected), strict=True):
        values = np.unique(theirs)
        shares = [np.sort(x).searchsorted(values, "right") / len(x) for x in (ours, theirs)]
        assert np.abs(shares[0] - shares[1]).max() < 0.037  # Kolmogorov-Smirnov, at 0.1%.


def test_draws_are_the_same_on_any_ranks_and_workers_and_new_each_epoch(cat):
    build(cat, x=[image_bytes(photo(n, 40, 50), "JPEG") for n in range(12)])
    decoders = {"x": Image(16, crop="random", flip=0.5)}

    def epoch(ranks=1, number=0, seed=0, shuffle=True, transform=None, **options):
        dataset, found = dataset_of(cat, decoders=decoders, transform=transform), {}
        for rank in range(ranks):
            options |= {"rank": rank, "world_size": ranks, "shuffle": shuffle, "seed": seed}
            (loader := Loader(dataset, 6 // ranks, **options)).set_epoch(number)
            for batch in loader:
                found |= zip(batch["sample_id"].tolist(), batch["x"].clone(), strict=True)
        return torch.stack([found[key] for key in sorted(found)])

    first = epoch()
    for same in epoch(3), epoch(shuffle=False), epoch(transform=dict, num_workers=2):
        assert torch.equal(first, same)
    for other in epoch(number=1), epoch(seed=1):
        assert (first != other).flatten(1).any(1).all()


def test_views_come_as_a_list_and_masks_follow_each(cat):
    mask = PIL.Image.fromarray(photo(3)[..., 0] // 64).convert("P")
    shown = np.dstack([np.asarray(mask) * 80] * 3)
    write_tar("s.tar", {"0.png": image_bytes(shown), "0.seg.png": image_bytes(mask)})
    cat.build("s.tar")
    views = [Image(size, crop="random", flip=0.5) for size in (96, 96, 64)]
    decoders = {"png": views, "seg.png": Image(mode=None, like="png")}
    for transform in None, dict:
        (batch,) = Loader(dataset_of(cat, times(4), decoders=decoders, transform=transform), 4)
        assert [tuple(view.shape) for view in batch["png"]] == [(4, 3, n, n) for n in (96, 96, 64)]
        assert not torch.equal(*batch["png"][:2])
        for view, ids in zip(batch["png"], batch["seg.png"], strict=True):
            assert (ids.shape[1], ids.dtype) == (1, torch.uint8)
            assert ((view[:, :1] / 80).round() == ids).float().mean() > 0.85


def test_stored_values_are_kept(cat, caplog):
    arrays = [np.array([[0, 1500, 65535]], "u2"), np.array([[0.25, -3, 1e6]], "f4")]
    arrays += [np.array([[-5, 0, 1 << 20]], "i4"), np.array([[True, False, True]])]
    formats = "PNG", "TIFF", "TIFF", "PNG"
    build(cat, x=list(map(image_bytes, map(PIL.Image.fromarray, arrays), formats)))
    assert [x[0].tolist() for x in decoded(cat, Image(mode=None))] == [a.tolist() for a in arrays]
    doubled = decoded(cat, Image((1, 6), crop=None, mode=None))
    assert [x[0].tolist() for x in doubled] == [a.repeat(2, 1).tolist() for a in arrays]
    assert not caplog.text


def test_modes_and_exif(cat):
    turned = PIL.Image.Exif()
    turned[0x0112] = 6
    rgba = np.dstack([photo(4, 20, 30), photo(5, 20, 30)[..., 0]])
    jpeg = image_bytes(photo(4, 20, 30), "JPEG", exif=turned)
    build(cat, x=[image_bytes(rgba), jpeg])
    assert error(decoded(cat, Image(mode="RGBA"))[0], rgba) == (0, 0)
    assert error(decoded(cat, Image(mode="L"))[1], np.rot90(opened(jpeg).convert("L"), -1))[1] == 0
    assert error(decoded(cat, Image())[1], np.rot90(opened(jpeg), -1))[1] == 0
    assert error(decoded(cat, Image(exif=False))[1], opened(jpeg))[1] == 0


def test_a_mask_of_another_shape_is_a_bad_row(cat):
    build(cat, x=[image_bytes(photo(0, 40, 60))], mask=[image_bytes(photo(0, 60, 40))])
    decoders = {"x": Image(16), "mask": Image(mode=None, like="x")}
    with pytest.raises(
        ShardcatError, match=r"row 0 .*'mask', its 40 x 60 image is not shaped like"
    ):
        read_all(dataset_of(cat, decoders=decoders))


def test_crops_are_the_same_from_a_tars_map_as_from_copies(cat):
    (turned := PIL.Image.Exif())[0x0112] = 6
    kinds = [("JPEG", {}), ("JPEG", {"exif": turned}), ("JPEG", {"progressive": True}), ("PNG", {})]
    contents = [image_bytes(photo(0, 90, 60), format, **options) for format, options in kinds] * 3
    write_tar("a/s.tar", {f"{n:02}.jpg": content for n, content in enumerate(contents)})
    write_parquet("b/s.parquet", {"jpg": contents})
    batches = []
    for name in "ab":
        cat.build(name)
        sql = f"SELECT sample_id FROM by_dataset.{name} ORDER BY ALL"
        dataset = dataset_of(cat, sql, decoders={"jpg": Image(16, crop="random", flip=0.5)})
        batches += [batch["jpg"] for batch in Loader(dataset, 12)]
    assert torch.equal(*batches)


def test_a_cut_jpeg_is_bad_wherever_its_crop_lies(cat):
    content = image_bytes(photo(0, 300, 100), "JPEG")
    build(cat, x=[content[:-500]])
    dataset = dataset_of(cat, times(20), decoders={"x": Image(16, crop="random")})
    for row in range(20):
        with pytest.raises(ShardcatError, match="damaged"):
            dataset[row]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"size": 0}, "size is 0"),
        ({"size": 224, "resize": 200}, "resize is 200"),
        ({"crop": "random"}, "size is None"),
        ({"size": 8, "crop": "middle"}, "crop is 'middle'"),
        ({"size": 8, "scale": (0.5, 1)}, "applies only to crop='random'"),
        ({"size": 8, "crop": "random", "scale": (1, 0.5)}, "scale is"),
        ({"flip": 2}, "flip is 2"),
        ({"mode": "BGR"}, "mode is 'BGR'"),
        ({"size": 8, "like": "x"}, "Give none"),
        ({"vflip": 1, "like": "x"}, "Give none"),
        ({"vflip": -1}, "vflip is -1"),
        ({"filter": "lanczos"}, "filter is 'lanczos'"),
        ({"size": 8, "max_pixels": 100}, "max_pixels is 100"),
        ({"crop": "pad"}, "size to pad to"),
        ({"size": 8, "resize": 9, "crop": "pad"}, "crop is 'pad'"),
        ({"size": 8, "fill": 114}, "only to crop='pad'"),
        ({"size": 8, "crop": "pad", "fill": 300, "mode": "RGB"}, "fill is 300"),
        ({"size": ("h", 8)}, "size is"),
        ({"size": ("h", "w"), "resize": 9}, "resize is 9"),
    ],
)
def test_options_that_cannot_work(options, problem):
    with pytest.raises(ShardcatError, match=problem):
        Image(**options)


def test_arrays_and_pgms_follow_their_photo(cat):
    depth = np.arange(6, dtype="f4").reshape(2, 3)
    members = {"0.jpg": image_bytes(photo(0, 20, 30), "JPEG"), "0.npy": depth}
    write_tar("s.tar", members | {"0.pgm": b"P5 3 2 19\n" + bytes(range(6))})
    cat.build("s.tar")
    decoders = dict.fromkeys(("npy", "pgm"), Image(like="jpg")) | {"jpg": Image((2, 3), flip=1)}
    row = dataset_of(cat, decoders=decoders)[0]
    assert row["npy"].tolist() == row["pgm"].tolist() == [[[2, 1, 0], [5, 4, 3]]]


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_exif_is_applied_or_left_in_any_format(cat, format):
    exifs = [PIL.Image.Exif() for _ in range(8)]
    for number, exif in enumerate(exifs, 1):
        exif[0x0112] = number
    build(cat, x=[image_bytes(photo(0, 4, 6), format, exif=exif) for exif in exifs])
    assert [error(x, photo(0, 4, 6))[1] for x in decoded(cat, Image(exif=False))] == [0] * 8
    assert [x.shape[1] for x in decoded(cat, Image())] == [4] * 4 + [6] * 4


def test_bicubic_is_close_to_pillows(cat):
    """The strip is resized by Pillow itself."""
    contents = [image_bytes(photo(0, *size)) for size in ((150, 200), (30, 41), (70, 900))]
    build(cat, x=contents)
    views = decoded(cat, Image(56, resize=64, filter="bicubic"))
    for found, content in zip(views, contents, strict=True):
        expected = resized_and_centred(opened(content), 64, 56, PIL.Image.Resampling.BICUBIC)
        mean, most = error(found, expected)
        assert mean < 0.1 and most <= 2


def test_vflip_has_its_chance_and_is_not_tied_to_flip(cat):
    build(cat, x=[image_bytes(ruler(2, 2))])
    corners = torch.stack(decoded(cat, Image(flip=0.5, vflip=0.25), times(1000)))[:, :2, 0, 0]
    shares = (2 * corners[:, 0] + corners[:, 1]).bincount() / 1000
    assert shares.tolist() == pytest.approx([0.375, 0.375, 0.125, 0.125], abs=0.05)


def test_max_pixels_only_shrinks_and_masks_follow(cat):
    sizes = (60, 80), (20, 30), (2, 9000), (98, 70)
    build(
        cat,
        x=[image_bytes(photo(0, *size)) for size in sizes],
        mask=[image_bytes(np.ones((h // 2, w // 2), np.uint8)) for h, w in sizes],
    )
    rows = read_all(
        dataset_of(cat, decoders={"x": Image(max_pixels=1200), "mask": Image(like="x")})
    )
    for name in "x", "mask":
        assert [row[name].shape[1:] for row in rows] == [(30, 40), (20, 30), (1, 1200), (40, 29)]
    assert (
        error(rows[0]["x"], PIL.Image.fromarray(photo(0, 60, 80)).resize((40, 30), BILINEAR))[1]
        <= 1
    )
    assert decoded(cat, Image(resize=60, max_pixels=2400))[1].shape == (3, 40, 60)


def test_a_letterbox_has_the_whole_picture_in_its_middle(cat):
    build(cat, x=[image_bytes(photo(0, 30, 60))], mask=[image_bytes(np.ones((30, 60), np.uint8))])
    decoders = {"x": Image((15, 20), crop="pad", fill=114), "mask": Image(like="x", fill=-100)}
    row, expected = dataset_of(cat, decoders=decoders)[0], np.full((15, 20, 3), 114)
    expected[2:12] = PIL.Image.fromarray(photo(0, 30, 60)).resize((20, 10), BILINEAR)
    assert error(row["x"], expected)[1] <= 1
    assert row["mask"][0].tolist() == [[value] * 20 for value in [-100] * 2 + [1] * 10 + [-100] * 3]


def test_sizes_from_columns_make_aspect_buckets(cat):
    sizes = [(40, 80), (90, 45), (50, 100), (80, 40)]
    build(cat, x=[image_bytes(ruler(*size)) for size in sizes], w=[24, 12, 24, 12])
    sql = "SELECT sample_id, 288 / w AS h FROM samples"  # One is carried, and one is the shard's.
    dataset = dataset_of(cat, sql, columns=["x"], decoders={"x": Image(("h", "w"))})
    wide, tall = Loader(dataset, 2, batching=GroupBy("h", interleave=False))
    assert [wide["x"].shape, tall["x"].shape] == [(2, 3, 12, 24), (2, 3, 24, 12)]
    assert list(wide) == ["sample_id", "x"]
    assert (
        error(wide["x"][0], PIL.Image.fromarray(ruler(40, 80)).resize((24, 12), BILINEAR))[1] <= 1
    )

    # With a ratio of 1, a random crop has its row's shape, and nothing is stretched.
    view = Image(("h", "w"), crop="random", scale=(0.2, 0.8), ratio=(1, 1), mode=None)
    boxes = boxes_of(decoded(cat, view, "SELECT sample_id, 1440 / w AS h, 5 * w AS w FROM samples"))
    assert (boxes[:, 3] / boxes[:, 2]).tolist() == pytest.approx([2, 0.5, 2, 0.5], rel=0.05)


def test_a_size_that_a_row_lacks_is_refused(cat):
    build(cat, x=[image_bytes(ruler(4, 4))] * 4, h=[4, None, 0.5, 1e9])
    with pytest.raises(ShardcatError, match="Image's size, a row has no column 'w'"):
        dataset_of(cat, decoders={"x": Image(("h", "w"))})
    dataset = dataset_of(cat, decoders={"x": Image(("h", "h"))})
    for row, problem in (1, "not whole pixels"), (2, "not whole pixels"), (3, "past the limit"):
        with pytest.raises(ShardcatError, match=f"row {row} .*{problem}"):
            dataset.__getitems__([0, row])


def test_crops_and_flips_are_those_of_saved_runs(cat):
    """The corners were recorded before Image had `vflip` or `color`."""
    build(cat, x=[image_bytes(ruler(50, 60))])
    views = [Image(64, crop="random", flip=0.5, vflip=1e-9, mode=None)] * 2
    (batch,) = Loader(dataset_of(cat, times(3), decoders={"x": views}), 3, seed=1)
    assert [
        view[:, :2, ::63, ::63].diagonal(0, 2, 3).flatten(1).tolist() for view in batch["x"]
    ] == [
        [[13, 38, 3, 36], [2, 47, 7, 58], [6, 42, 38, 1]],
        [[13, 44, 17, 57], [2, 47, 56, 2], [1, 48, 13, 52]],
    ]
