"""`loaders.Color`, against what torchvision has Pillow and torch do."""

import colorsys
import sys
from collections import Counter
from itertools import permutations

import numpy as np
import PIL.Image
import pytest
import torch
from PIL import ImageEnhance, ImageOps

from loaders import Color, Image, Loader, ShardcatError
from loaders.media.image import color
from loaders.media.image.recolor import recolor
from tests.support import chi_squared, dataset_of, image_bytes, pixels, run_forked, write_parquet
from tests.support.media import error, photo

cv2 = pytest.importorskip("cv2")

SOURCES = [photo(0, 48, 64), pixels(1, 48, 64), pixels(2, 1, 1), pixels(3, 4, 1), pixels(4, 1, 4)]
ENHANCERS = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color


@pytest.fixture
def views(cat):
    """Gives a source's views under a list of Images, so many times each."""
    write_parquet("data/s.parquet", {"x": list(map(image_bytes, SOURCES))})
    cat.build("data")

    def of(images, source=0, times=1):
        sql = f"SELECT sample_id FROM samples, range({times}) WHERE row_idx = {source}"
        (batch,) = Loader(dataset_of(cat, sql, decoders={"x": images}), times)
        return batch["x"]

    return of


def jittered(image, at, amount):
    if at < 3:
        return ENHANCERS[at](image).enhance(amount)
    if image.mode == "L":
        return image
    hsv = np.array(image.convert("HSV"))
    hsv[..., 0] += np.uint8(int(amount * 255) % 256)
    return PIL.Image.frombytes("HSV", image.size, hsv.tobytes()).convert("RGB")


def exactly(amounts, **options):
    """A jitter with these amounts, by their places."""
    return Color([(amounts[at],) * 2 if at in amounts else 0 for at in range(4)], **options)


def blurred(image, sigma):
    """torchvision's GaussianBlur(9)."""
    weights = (-0.5 * (torch.arange(-4, 5) / sigma) ** 2).softmax(0)
    planes = torch.from_numpy(image).permute(2, 0, 1)[:, None].float()
    padded = torch.nn.functional.pad(planes, (4,) * 4, "reflect")
    found = torch.nn.functional.conv2d(padded, weights.outer(weights)[None, None])
    return found[:, 0].round().permute(1, 2, 0).numpy()


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_each_operation_is_close_to_pillows(views, mode):
    jitters = [(at, factor) for at in range(3) for factor in (0, 0.613, 0.87, 1.391, 2.5)]
    jitters += [(3, turn) for turn in (-0.5, -0.1, 0.003, 0.07, 0.5)]
    colors = [*(exactly(dict([each])) for each in jitters), Color(gray=1), Color(solarize=1)]
    for source, array in enumerate(SOURCES):
        image = PIL.Image.fromarray(array).convert(mode)
        *found, gray, solarized = views([Image(mode=mode, color=each) for each in colors], source)
        for (view,), (at, amount) in zip(found, jitters, strict=True):
            mean, most = error(view, jittered(image, at, amount))
            bounds = (1.5, 13) if at == 3 else (0.6, 1)
            assert most <= bounds[1] and (source > 1 or mean < bounds[0]), (source, at, amount)
        assert error(gray[0], image.convert("L").convert(mode))[1] <= 1
        assert error(solarized[0], ImageOps.solarize(image, 128))[1] == 0


def test_hue_is_the_exact_turn_rounded(views):
    turns = [step / 255 for step in (-127, -100, -64, -43, -42, -9, 1, 25, 42, 43, 85, 110, 127)]
    images = [Image(color=exactly({3: turn * (1 + 1e-9)})) for turn in turns]
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in SOURCES[1].reshape(-1, 3).tolist()]
    # So many are turned in several groups.
    for found, turn in zip(views(images, 1, 30), turns, strict=True):
        exact = np.array([colorsys.hsv_to_rgb((h + turn) % 1, s, v) for h, s, v in hsv])
        assert np.abs(found.flatten(2).numpy() - exact.T).max() < 0.51, turn


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_rows_colours_do_not_depend_on_its_batch(cat, mode):
    write_parquet("data/s.parquet", {"x": list(map(image_bytes, SOURCES * 6))})
    cat.build("data")
    strong = Color((0.8, 0.8, 0.8, 0.5), p=0.8, gray=0.3, blur=0.5, solarize=0.3)
    images = [
        Image(flip=0.5, color=strong, mode=mode),
        Image(8, mode=mode),
        Image(20, crop="pad", color=Color((0, 0.4, 0, 0.1)), mode=mode),
    ]
    dataset = dataset_of(cat, decoders={"x": images})
    for at, row in enumerate(dataset.__getitems__(range(30))):
        assert all(map(torch.equal, row["x"], dataset[at]["x"])), at


def test_the_blur_is_within_a_level_of_torchvisions():
    sigmas, views = np.linspace(0.1, 2, 40), [SOURCES[1].copy() for _ in range(40)]
    nothing = color.recolors_of([Color()], np.zeros((40, color.COLOR_DRAWS)), True)
    recolor(views, nothing._replace(sigmas=sigmas), [0] * 40)
    for found, sigma in zip(views, sigmas.tolist(), strict=True):
        assert np.abs(found - blurred(SOURCES[1], sigma)).max() <= 1, sigma


def test_sigmas_are_spread_from_a_tenth_to_two(views):
    sigmas = np.linspace(0.1, 2, 39)
    table = np.stack([blurred(SOURCES[1], sigma) for sigma in sigmas])[:, :8]
    found = views(Image(color=Color(blur=1)), 1, 300).permute(0, 2, 3, 1).numpy()[:, :8]
    drawn = [sigmas[np.abs(table - view).sum((1, 2, 3)).argmin()] for view in found]
    assert np.quantile(drawn, [0.25, 0.5, 0.75, 1]) == pytest.approx(
        [0.58, 1.05, 1.53, 2], abs=0.15
    )


def test_the_jitters_come_in_any_order(views):
    """These amounts clip, so that each order gives other pixels."""
    amounts, expected = {0: 1.8, 1: 0.4, 3: 0.3}, []
    for order in permutations(amounts):
        image = PIL.Image.fromarray(SOURCES[0])
        for at in order:
            image = jittered(image, at, amounts[at])
        expected.append(image)
    found = views(Image(color=exactly(amounts)), times=240)
    errors = np.array([[error(view, image)[0] for image in expected] for view in found])
    assert errors.min(axis=1).max() < 2
    assert chi_squared(np.bincount(errors.argmin(axis=1), minlength=6)) < 20.5  # At 0.1%.


def test_chances_and_ranges(views):
    colors = Color((1.5, 0, 0, 0), p=0.8), Color(gray=0.2, solarize=0.5), Color(blur=0.3)
    bright, both, blur = views([Image(color=each) for each in colors], 3, 2000)
    stored = torch.from_numpy(SOURCES[3]).permute(2, 0, 1)
    darkest = stored.masked_fill(stored < 20, 255).argmin()
    assert stored.flatten()[darkest] < 100
    factors = bright.flatten(1)[:, darkest] / stored.flatten()[darkest]
    is_same = (bright == stored).flatten(1).all(1)
    assert is_same.float().mean() == pytest.approx(0.2, abs=0.03)
    quartiles = factors[~is_same].quantile(torch.linspace(0, 1, 5)).tolist()
    assert quartiles == pytest.approx([0, 0.625, 1.25, 1.875, 2.5], abs=0.1)
    is_gray, is_dark = (both[:, 0] == both[:, 1]).flatten(1).all(1), both.flatten(1).amax(1) < 128
    counts = Counter(zip(is_gray.tolist(), is_dark.tolist(), strict=True))
    assert chi_squared([counts[key] for key in sorted(counts)], [4, 4, 1, 1]) < 16.3
    # A sigma under 0.3 changes nothing.
    assert (blur != stored).flatten(1).any(1).float().mean() == pytest.approx(0.27, abs=0.03)


def test_colour_moves_no_crop_and_spares_masks_and_padding(cat):
    content = image_bytes(SOURCES[0], "JPEG")
    write_parquet("data/s.parquet", {"x": [content], "mask": [content], "target": [content]})
    cat.build("data")

    def batch(color):
        crop = Image(16, crop="random", flip=0.5, vflip=0.5, color=color)
        decoders = {
            "x": [crop, crop, Image(32, crop="pad", fill=200, flip=0.5, color=color)],
            "mask": Image(like="x"),
            "target": Image(like="x", mode="RGB"),
        }
        sql = "SELECT sample_id FROM samples, range(20)"
        return next(iter(Loader(dataset_of(cat, sql, decoders=decoders), 20)))

    plain, solarized = batch(None), batch(Color(solarize=1))
    for name in "mask", "target":
        assert all(map(torch.equal, plain[name], solarized[name]))
    expected = [view.minimum(255 - view) for view in plain["x"]]
    expected[2][:, :, :4] = expected[2][:, :, -4:] = 200
    assert all(map(torch.equal, solarized["x"], expected))


def test_draws_are_the_same_on_threads_and_in_forks_and_new_each_epoch(cat):
    write_parquet("data/s.parquet", {"x": [image_bytes(photo(0, 300, 300))] * 4})
    cat.build("data")
    decoders = {"x": Image(color=Color((0.4, 0.4, 0.2, 0.1), gray=0.2, blur=0.5))}
    manifest = dataset_of(cat, decoders=decoders)

    def epoch(number=0, **options):
        (loader := Loader(manifest, 2, **options)).set_epoch(number)
        return torch.cat([batch["x"] for batch in loader])

    first = epoch(num_workers=2)
    assert cv2.getNumThreads() == 1
    assert run_forked(lambda: sys.exit(not torch.equal(epoch(), first))) == 0
    assert (first != epoch(1)).flatten(1).any(1).all()
    assert (first[1:] != first[0]).flatten(1).any(1).all()


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: Color(0.4), "jitter is 0.4"),
        (lambda: Color((0.4, 0.4, 0.4)), "jitter is"),
        (lambda: Color((-0.1, 0, 0, 0)), "jitter is"),
        (lambda: Color((0, (2, 1), 0, 0)), "jitter is"),
        (lambda: Color((0, 0, 0, 0.6)), "jitter is"),
        (lambda: Color(solarize=128), "solarize is 128"),
        (lambda: Image(color=0.5), "color is 0.5"),
        (lambda: Image(color=Color(), mode="RGBA"), "not for masks or RGBA"),
        (lambda: Image(color=Color(), mode=None), "not for masks or RGBA"),
    ],
)
def test_options_that_cannot_work(make, problem):
    with pytest.raises(ShardcatError, match=problem):
        make()


def test_without_opencv_the_extra_is_named(monkeypatch):
    color.opencv.cache_clear()
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(ShardcatError, match=r"shardcat\[color\]"):
        Color(gray=1)
