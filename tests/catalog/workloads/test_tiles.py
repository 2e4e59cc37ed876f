"""`catalog.workloads.tiles`. tests/examples has its filters and shuffles."""

import subprocess
import sys
from itertools import islice

from catalog.workloads.tiles import make_openpath_loader, parse_openpath_path
from tests.support import image_bytes, pixels, write_bytes, write_tar


def test_the_dataset_string():
    assert parse_openpath_path("openpath:glob=s3://b/*.tar,c::mag=2.5") == (
        "s3://b/*.tar,c",
        None,
        2.5,
    )


def test_it_never_ends_resumes_and_loses_one_tile_to_bad_json():
    members = {}
    for n in range(6):
        members[f"{n}.jpg"] = image_bytes(pixels(n), "JPEG")
        members[f"{n}.json"] = {"wsi_id": f"s{n // 5}"} if n else b"{"
    write_tar("a.tar", members)
    write_bytes("slides.list", b"s0\n")

    def loader():
        spec = "openpath:glob=*.tar:split=slides.list"
        return make_openpath_loader(spec, 2, 1, type, list, prefetch_factor=1)

    def keys(batches, count):
        return [key for batch in islice(batches, count) for _, key in batch]

    running = loader()
    assert sorted(keys(running, 4)) == list("11223344")
    (resumed := loader()).load_state_dict(running.state_dict())
    assert keys(resumed, 5) == keys(running, 5)


def test_two_stars_match_one_folder_unless_asked():
    for folder in "a", "a/held":
        write_tar(f"t/{folder}/s.tar", {"0.jpg": image_bytes(pixels(), "JPEG"), "0.json": {}})
    for recursive in False, True:
        loader = make_openpath_loader(
            "openpath:glob=t/**/*.tar", 1, 0, id, list, recursive=recursive
        )
        assert len(loader) == 1 + recursive


def test_a_restart_opens_no_database_yet_sees_each_change():
    def write(name, slide):
        write_tar(name, {"0.jpg": image_bytes(pixels(), "JPEG"), "0.json": {"wsi_id": slide}})

    def rows():
        return len(make_openpath_loader(spec, 1, 0, id, list))

    spec = "openpath:glob=t/*/*.tar:split=slides.txt"
    write("t/a/0.tar", "kept")
    write("t/a/1.tar", "other")
    write_bytes("slides.txt", b"kept\n")
    assert rows() == 1
    program = (
        "import sys; from catalog.workloads.tiles import make_openpath_loader as make\n"
        f"next(iter(make({spec!r}, 1, 0, id, list)))\n"
        "print(sorted({'duckdb', 'pandas'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
    write("t/b/0.tar", "kept")
    assert rows() == 2
    write("t/a/1.tar", "kept")
    assert rows() == 3
    write("t/b/1.tar", "new")
    assert rows() == 3
    write_bytes("slides.txt", b"new\n")
    assert rows() == 1
