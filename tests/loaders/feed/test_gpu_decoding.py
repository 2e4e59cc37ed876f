"""`decode="gpu"`. Its stages also run on the CPU, wherever torchvision is installed."""

import pytest
import torch
from PIL import Image

from loaders import Loader, ShardcatError
from loaders.feed.gpu_jpeg import Encoded, JpegStage, LeaveJpegs
from loaders.media.images import Images
from tests.support import dataset_of, image_bytes, pixels, write_parquet, write_tar


def pictures():
    """Two plain JPEGs, then three images that nvJPEG must not be given."""
    image, turned = Image.fromarray(pixels(0, 3, 4)).resize((64, 48)), Image.Exif()
    turned[0x0112] = 3
    return [
        image_bytes(image, "JPEG", subsampling=0),
        image_bytes(image.convert("L"), "JPEG"),
        image_bytes(image, "JPEG", exif=turned),
        image_bytes(image.convert("CMYK"), "JPEG"),
        image_bytes(image, "PNG"),
    ]


def assert_close(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, torch.uint8)
    assert (found.cpu().float() - expected).abs().mean((1, 2, 3)).max() < 4


def test_only_plain_whole_jpegs_stay_encoded():
    column = LeaveJpegs("tensor").decode([*pictures(), None], str)
    assert [type(value) is Encoded for value in column] == [True, True, False, False, False, False]
    with pytest.raises(ShardcatError, match="damaged"):
        LeaveJpegs("tensor").decode([pictures()[0][:-200]], str)


@pytest.mark.parametrize("size", [None, (32, 32)])
def test_stages_give_the_pixels_of_the_cpu_path(size):
    pytest.importorskip("torchvision")
    begun = LeaveJpegs("tensor", size).decode(pictures(), str)
    column = [value if type(value) is Encoded else torch.from_numpy(value) for value in begun]
    found = JpegStage(size)({"image": column}, torch.device("cpu"))["image"]
    assert found.is_contiguous(memory_format=torch.channels_last)
    assert_close(found, torch.from_numpy(Images("tensor", size).decode(pictures(), str)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_loader_decodes_on_the_gpu(cat):
    pytest.importorskip("torchvision")
    write_parquet("data/s.parquet", {"image": pictures()})
    cat.build("data")
    dataset = dataset_of(cat, images="tensor")
    (found,), (expected,) = Loader(dataset, 5, device="cuda", decode="gpu"), Loader(dataset, 5)
    assert found["image"].is_cuda
    assert_close(found["image"], expected["image"])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("decode", "transform"), [("gpu", None), ("cpu", None), ("cpu", dict)])
def test_images_are_whole_while_the_gpu_is_busy(cat, decode, transform):
    pytest.importorskip("torchvision")
    images = (Image.fromarray(pixels(n, 3, 3)).resize((128, 128)) for n in range(640))
    write_tar("data/s.tar", {f"{n}.jpg": image_bytes(i, "JPEG") for n, i in enumerate(images)})
    cat.build("data")
    dataset = dataset_of(cat, images="tensor", transform=transform)
    work, found = torch.rand(4096, 4096, device="cuda"), []
    for batch in Loader(dataset, 16, device="cuda", decode=decode, num_workers=2):
        work = (work @ work).tanh()
        found.append(batch["jpg"].clone())
    assert_close(torch.cat(found), torch.cat([batch["jpg"] for batch in Loader(dataset, 16)]))


def test_options_that_cannot_work_are_refused(cat, numbers):
    for dataset, decode, remedy in (
        (dataset_of(cat), "tpu", "'cpu' or 'gpu'"),
        (dataset_of(cat), "gpu", "images='tensor'"),
        (dataset_of(cat, images="tensor", transform=dict), "gpu", "no transform"),
        (dataset_of(cat, images="tensor"), "gpu", "device='cuda'"),
    ):
        with pytest.raises(ShardcatError, match=remedy):
            Loader(dataset, 2, decode=decode)
